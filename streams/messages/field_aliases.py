"""The names that a message's field or a table's column may have, by role.

Names are spelled as `normalize_name` returns them, and separated by whitespace. An earlier name takes
precedence over a later one.
"""

import re

# Each line is one priority group. Two columns of a table that match the same line are ambiguous.
TIME_ALIASES = """
timestamp createdat orderdate invoicedate datecreated purchasedate purchasedat orderedat eventtime
datetime transactiondate transactiontimestamp ordertimestamp ordercreatedat created saledate postdate
date
time ordertime purchasetime processedat paidat paiddate datepaid ts
"""
# A field with one of these names may hold something other than the event's time.
GENERIC_TIME_ALIASES = ("created", "date", "time", "ts")
PURCHASE_ALIASES = {
    "time_of_day": "time ordertime",
    "quantity": "quantity qty lineitemquantity itemquantity productquantity quantityrefund "
    "quantityordered qtyordered",
    "type": "eventtype event eventname transactiontype action type",
    "status": "orderstatus status poststatus state",
    "payment_status": "financialstatus paymentstatus",
    "cancelled_at": "cancelledat canceledat",
    "order": "orderid ordernumber orderno order invoiceno invoice invoicenumber",
    # "total" and "amount" are absent, because exports use them for the whole order.
    "value": "value linetotal lineitemtotal itemtotal rowtotal linevalue lineamount salesvalue",
    "unit_price": "unitprice lineitemprice itemprice productprice itemcost price",
}
ITEM_ALIASES = {"available": "available instock", "recommendable": "recommendable"}

_PUNCTUATION_PATTERN = re.compile(r"[\W_]")


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without whitespace or punctuation."""
    return _PUNCTUATION_PATTERN.sub("", name.lower())


def is_event_name(name: str) -> bool:
    """Return whether the "type" field `name` always holds an event type. Others may hold a product type."""
    return "event" in normalize_name(name)
