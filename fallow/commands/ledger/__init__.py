"""`fallow ledger`. Its commands need only the database, and not a running Fallow."""

import gc

import typer

from fallow.commands.ledger.adjust import reattribute, reprice
from fallow.commands.ledger.bills import charge, reconcile, undo
from fallow.commands.ledger.budgets import budgets
from fallow.commands.ledger.close import close, verify
from fallow.commands.ledger.load import import_recording, rebuild
from fallow.commands.ledger.read import export, history, report, savings

app = typer.Typer(no_args_is_help=True, help="Report, export, correct and close the cost ledger.")


@app.callback()
def _prepare() -> None:
    gc.set_threshold(500_000)  # else a quarter of the time goes on searching rows for cycles


app.command()(report)
app.command()(export)
app.command()(savings)
app.command()(budgets)
app.command()(verify)
app.command()(close)
app.command()(reprice)
app.command()(reattribute)
app.command()(reconcile)
app.command()(charge)
app.command()(undo)
app.command()(history)
app.command("import")(import_recording)
app.command()(rebuild)
