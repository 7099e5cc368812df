"""Assigns roles, such as "user", "item" and "time", to a table's columns by their header names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from freshrec.errors import InputError
from freshrec.settings.readers import ReadingSettings
from streams.messages.field_aliases import ITEM_ALIASES, PURCHASE_ALIASES, TIME_ALIASES, normalize_name
from streams.messages.record_batch import RecordKind

ColumnRoles = dict[str, int]  # role -> column index

# A column that packs several line items into one cell has this role, followed by its column index.
PACKED_ITEMS_ROLE_PREFIX = "packed_items_"

# Known header names, as `normalize_name` returns them. For a required role, each line is one priority
# group: an earlier line takes precedence, and two matches from one line are ambiguous. For an optional role,
# each name takes precedence over the names after it.
_USER_NAMES = """
userid customerid customernumber customerno customercode customerkey custid clientid buyerid shopperid
customeruserid customeruser memberid accountid visitorid householdid householdkey
customeremail email emailaddress billingemail emailbilling buyeremail useremail contactemail
user customer client buyer username
"""
_ITEM_NAMES = """
itemproductid lineitemproductid
lineitemsku itemsku
itemid productid sku stockcode productsku productcode itemcode articleid articlenumber itemnumber asin
itemids productids skus
variantsku variantid ean upc barcode
item product article
"""
_TITLE_NAMES = "title lineitemname productname itemname producttitle itemtitle"
_CATEGORY_NAMES = (
    "categories category productcategory productcategories itemcategory categorycode producttype"
)
_KNOWN_NAMES: dict[str, dict[str, str]] = {
    "purchases": {
        "user": _USER_NAMES,
        "item": f"{_ITEM_NAMES}lineitemname productname itemname",
        "time": TIME_ALIASES,
        **PURCHASE_ALIASES,
        "title": f"{_TITLE_NAMES} description",
        "categories": _CATEGORY_NAMES,
    },
    "items": {
        "item": f"{_ITEM_NAMES}id",
        "launched_at": "launchedat launchdate launched releasedate releasedat publishedat createdat",
        "time": "timestamp",
        "title": f"{_TITLE_NAMES} name description",
        "categories": _CATEGORY_NAMES,
        **ITEM_ALIASES,
    },
}
_REQUIRED_ROLES = {"purchases": ("user", "item", "time"), "items": ("item",)}
_NATIVE_NAMES = {"user": "user_id", "item": "item_id", "time": "timestamp"}  # freshrec's own field names
_PACKED_ITEMS_NAME_PATTERN = re.compile(r"lineitem(s|\d+)")
_MAX_COLUMN_LIST_LENGTH = 1000  # characters, in an error message


class HeaderScore(NamedTuple):
    """The number of roles that a row's cells match. A greater tuple is more likely to be the header."""

    required_role_count: int
    role_count: int


def find_candidate_names(
    kind: RecordKind, header: Sequence[str], settings: ReadingSettings
) -> dict[str, list[str]]:
    """Return the names in `header` that match each role of `kind`. Roles with no match are omitted."""
    names_by_role = {}
    for role in _KNOWN_NAMES[kind]:
        if column_indexes := _find_candidate_columns(kind, role, header, settings):
            names_by_role[role] = [header[index] for index in column_indexes]
    return names_by_role


def compute_header_score(kind: RecordKind, header: Sequence[str], settings: ReadingSettings) -> HeaderScore:
    """Count the roles of `kind` that the cells of `header` match."""
    names_by_role = find_candidate_names(kind, header, settings)
    required_role_count = sum(role in names_by_role for role in _REQUIRED_ROLES[kind])
    return HeaderScore(required_role_count, len(names_by_role))


def is_header(kind: RecordKind, header: Sequence[str], settings: ReadingSettings) -> bool:
    """Return True if `header` matches every role that `kind` requires."""
    return compute_header_score(kind, header, settings).required_role_count == len(_REQUIRED_ROLES[kind])


def assign_column_roles(
    table_name: str, kind: RecordKind, header: Sequence[str], settings: ReadingSettings
) -> ColumnRoles:
    """Return the index in `header` of each role's column.

    Raises `InputError`, naming `table_name`, if a required role matches no column or several.
    """
    normalized_names = list(map(normalize_name, header))
    roles: ColumnRoles = {}
    for role in _KNOWN_NAMES[kind]:
        matches = _find_candidate_columns(kind, role, header, settings)
        candidates = [index for index in matches if index not in roles.values()]
        is_required = role in _REQUIRED_ROLES[kind]
        if (
            role == "item"
            and candidates
            and _PACKED_ITEMS_NAME_PATTERN.fullmatch(normalized_names[candidates[0]])
        ):
            roles |= {f"{PACKED_ITEMS_ROLE_PREFIX}{index}": index for index in candidates}
        elif len(candidates) == 1 or (candidates and not is_required):
            roles[role] = candidates[0]
        elif is_required:
            raise _build_role_error(table_name, kind, role, header, candidates, settings)
    # In a Shopify export, the "Name" column holds the order number.
    if kind == "purchases" and "order" not in roles and {"name", "lineitemname"} <= set(normalized_names):
        roles["order"] = normalized_names.index("name")
    return roles


def _get_setting_name(kind: RecordKind, role: str) -> str:
    """Return the name of the setting that selects the column for `role`. Only required roles have one."""
    if kind == "purchases":
        return f"{role}_column"
    return "items_id_column" if role == "item" else f"items_{role}_column"


def _get_configured_name(kind: RecordKind, role: str, settings: ReadingSettings) -> str | None:
    return getattr(settings, _get_setting_name(kind, role), None)


def _find_candidate_columns(
    kind: RecordKind, role: str, header: Sequence[str], settings: ReadingSettings
) -> list[int]:
    """Return the indexes of the columns in `header` that match `role` with the highest precedence."""
    names = list(map(normalize_name, header))

    # 1. The column that a setting names.
    if configured_name := _get_configured_name(kind, role, settings):
        if exact_matches := [index for index, name in enumerate(header) if name.strip() == configured_name]:
            return exact_matches
        expected_name = normalize_name(configured_name)
        return [index for index, name in enumerate(names) if name and name == expected_name]

    # 2. In an items file, the column that `item_column` names for the purchases.
    if kind == "items" and role == "item" and settings.item_column:
        expected_name = normalize_name(settings.item_column)
        if expected_name in names:
            return [names.index(expected_name)]

    # 3. freshrec's own field name, if the header has all of the required ones.
    required_roles = _REQUIRED_ROLES[kind]
    native_names = {_NATIVE_NAMES[required_role] for required_role in required_roles}
    if role in required_roles and native_names <= set(header):
        expected_name = normalize_name(_NATIVE_NAMES[role])
        return [index for index, name in enumerate(names) if name == expected_name]

    # 4. Known names.
    known_names = _KNOWN_NAMES[kind][role]
    priority_groups = known_names.strip().splitlines() if role in required_roles else known_names.split()
    if role == "item" and _has_order_id_and_status(names):
        # In a WooCommerce export, the item id identifies the order line, and SKUs are optional.
        priority_groups.insert(0, "productid")
    for group in priority_groups:
        if matches := [index for index, name in enumerate(names) if name in group.split()]:
            return matches

    # 5. Columns of packed line items.
    if role == "item":
        return [index for index, name in enumerate(names) if _PACKED_ITEMS_NAME_PATTERN.fullmatch(name)]
    return []


def _has_order_id_and_status(normalized_names: list[str]) -> bool:
    has_order_id = "orderid" in normalized_names or "ordernumber" in normalized_names
    has_status = "status" in normalized_names or "orderstatus" in normalized_names
    return has_order_id and has_status


def _build_role_error(
    table_name: str,
    kind: RecordKind,
    role: str,
    header: Sequence[str],
    candidates: list[int],
    settings: ReadingSettings,
) -> InputError:
    """Return the error for a required `role` whose `candidates` are empty or ambiguous."""
    flag = "--" + _get_setting_name(kind, role).replace("_", "-")
    if candidates:
        candidate_names = ", ".join(header[index].strip() for index in candidates)
        return InputError(
            f"{table_name} has {len(candidates)} columns that could be the {role}: "
            f"{candidate_names}. Choose one with {flag}, or rename one."
        )
    if configured_name := _get_configured_name(kind, role, settings):
        problem = f"no column {configured_name!r}"
    else:
        problem = f"no header row with a column for the {role}"
    column_names = ", ".join(name.strip() for name in header if name.strip())[:_MAX_COLUMN_LIST_LENGTH]
    return InputError(f"{table_name} has {problem}. Name one with {flag}. It has: {column_names}")
