"""What people write for a currency: a code, a sign or a name."""

import re

_CODES = """USD EUR GBP JPY CNY CHF CAD AUD NZD SGD HKD TWD KRW INR SEK NOK DKK ISK PLN CZK HUF RON ILS AED
SAR BRL MXN CLP ZAR THB MYR IDR VND UAH"""
# These count only in capitals, since some are words too.
_CODES_IN_CAPITALS = "TRY RUB PHP COP ARS PEN MAD EGP NGN KES QAR KWD BHD OMR PKR BGN RSD KZT"
_WORDS = {
    "EUR": "€ euro euros", "GBP": "£ sterling pound pounds", "USD": "us$", "CAD": "c$ ca$ cdn",
    "AUD": "a$ au$", "BRL": "r$ reais", "SGD": "s$", "HKD": "hk$", "NZD": "nz$", "INR": "₹", "KRW": "₩",
    "ILS": "₪ shekel shekels", "PLN": "zł zloty zlotys złoty", "CZK": "kč koruna", "JPY": "円 yen",
    "CNY": "rmb 元 yuan renminbi", "CHF": "franken", "HUF": "forint forints", "THB": "baht", "MYR": "ringgit",
    "IDR": "rupiah", "UAH": "hryvnia",
    "$": "$ dollar dollars", "¥": "¥ ￥", "kr": "kr krona kronor krone kroner kronen",
    "francs": "franc francs", "pesos": "peso pesos", "rupees": "rupee rupees",
}  # fmt: skip
# Signs and names that several currencies share.
SHARED_SIGNS = {
    "$": ("USD", "CAD", "AUD", "NZD", "SGD", "HKD", "TWD", "MXN", "CLP"),
    "¥": ("JPY", "CNY"),
    "kr": ("SEK", "NOK", "DKK", "ISK"),
    "francs": ("CHF", "XOF", "XAF"),
    "pesos": ("MXN", "CLP", "COP", "ARS", "PHP"),
    "rupees": ("INR", "PKR", "LKR"),
}
# By each word of a text that has been through `with_codes`, in lower case.
CURRENCIES = {
    **{code.lower(): code for code in _CODES.split()},
    **{f"iso{code.lower()}": code for code in _CODES_IN_CAPITALS.split()},
    **{word: meaning for meaning, words in _WORDS.items() for word in words.split()},
}
_COUNTRIES = {
    "USD": r"u\.? ?s\.?a?|united states|american?|américains?", "CAD": r"canad\w+|kanad\w+|can",
    "AUD": r"austral\w+|aus", "NZD": "new zealand|nz", "SGD": r"singap\w+", "HKD": "hong kong|hk",
    "TWD": r"(?:new )?taiwan\w*", "GBP": "british|uk", "CHF": "swiss|schweizer|suisses?", "JPY": "japanese",
    "CNY": "chinese", "KRW": "(?:south )?korean", "INR": "indian", "SEK": "swedish|svenska",
    "NOK": "norwegian|norske", "DKK": "danish|danske", "ISK": "icelandic", "PLN": "polish", "CZK": "czech",
    "BRL": "brazilian", "MXN": r"mexican\w*", "CLP": "chilean", "ZAR": "south african", "AED": "uae|emirati",
    "SAR": "saudi", "ILS": "israeli", "RON": "romanian", "VND": "vietnamese",
}  # fmt: skip
_SHARED_NAMES = "dollars?|pounds?|francs?|pesos?|rupees?|kron(?:a|or|er?|en)"
_UNITS = f"(?:{_SHARED_NAMES}|franken|yen|yuan|won|crowns?|koruna|zlotys?|rea(?:ls?|is)|rand|dirhams?|riyals?"
_UNITS += "|shekels?|le[iu]|dong)"
_NAMES = {
    code: re.compile(rf"(?i)\b(?:(?:{country})[ -]*(?:{_UNITS}\b|\$)|{_UNITS} (?:{country})\b)")
    for code, country in _COUNTRIES.items()
}
_IN_CAPITALS = re.compile(rf"\b(?:{'|'.join(_CODES_IN_CAPITALS.split())})\b")
_QUALIFIED = re.compile(rf"(?i)\bin ((?!whole|the|20)\w+(?: \w+)? (?:{_SHARED_NAMES}))\b")


def with_codes(text: str) -> str:
    """Turns a name such as Canadian dollars into one word."""
    for code, name in _NAMES.items():
        text = name.sub(f" {code} ", text)
    return _IN_CAPITALS.sub(lambda found: f"iso{found[0].lower()}", text)


def unknown_currency(text: str) -> str | None:
    """Such as Jamaican dollars, which must not pass for plain dollars."""
    found = _QUALIFIED.search(with_codes(text))
    return found[1] if found and found[1].split()[0].lower() not in CURRENCIES else None
