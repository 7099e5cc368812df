"""Settings that map a shop's own order format to purchase events."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, field_validator, model_validator


def _validate_jmespath(path: str) -> str:
    import jmespath  # Imported lazily, since most commands have no paths.

    try:
        jmespath.compile(path)
    except jmespath.exceptions.JMESPathError as error:
        summary = str(error).partition("\n")[0].rstrip(":")
        raise ValueError(f"it is not JMESPath ({summary})") from None
    return path


JmesPath = Annotated[str, AfterValidator(_validate_jmespath)]


class MappingSettings(BaseModel):
    """The paths and filters that `OrderMapper` applies. Field docstrings are command-line help."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    user_path: JmesPath | None = None
    """JMESPath to an order's customer, such as customer.id."""
    item_path: JmesPath | None = None
    """JMESPath to its products, such as line_items[].product_id."""
    time_path: JmesPath | None = None
    """JMESPath to its time, such as created_at."""
    order_id_path: JmesPath | None = None
    """JMESPath to its id, such as id. With it, an order counts once whatever its times."""
    order_filter: JmesPath | None = None
    """Take only the orders for which this holds, such as status == 'paid'."""
    refund_filter: JmesPath | None = None
    """Cancel the orders for which this holds, such as status == 'refunded'."""
    guest_ids: tuple[str, ...] | None = None
    """User ids that stand for guests, with commas between. Their purchases are counted and left out."""

    @field_validator("guest_ids", mode="before")
    @classmethod
    def _parse_guest_ids(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = value.split(",")
        elif isinstance(value, int):
            value = [value]
        if not isinstance(value, list | tuple):
            return value  # pydantic validates any other type.
        guest_ids = [str(guest_id).strip() for guest_id in value]
        return [guest_id for guest_id in guest_ids if guest_id]

    @model_validator(mode="after")
    def _check_paths_complete(self) -> Self:
        paths = self.user_path, self.item_path, self.time_path
        if any((*paths, self.order_id_path, self.order_filter, self.refund_filter)) and not all(paths):
            raise ValueError("orders need all of --user-path, --item-path and --time-path")
        return self
