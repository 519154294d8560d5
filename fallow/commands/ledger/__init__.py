"""`fallow ledger`. Its commands need only the database, and not a running Fallow."""

import typer

from fallow.commands.ledger.adjust import reattribute, reprice
from fallow.commands.ledger.close import close, verify
from fallow.commands.ledger.export import export
from fallow.commands.ledger.history import history
from fallow.commands.ledger.importing import import_recording
from fallow.commands.ledger.rebuild import rebuild
from fallow.commands.ledger.reconcile import reconcile
from fallow.commands.ledger.report import report
from fallow.commands.ledger.savings import savings

app = typer.Typer(no_args_is_help=True, help="Report, export, correct and close the cost ledger.")
app.command()(report)
app.command()(export)
app.command()(savings)
app.command()(verify)
app.command()(close)
app.command()(reprice)
app.command()(reattribute)
app.command()(reconcile)
app.command()(history)
app.command("import")(import_recording)
app.command()(rebuild)
