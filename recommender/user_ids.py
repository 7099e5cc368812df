"""The canonical spelling of user ids, which every input and every lookup uses."""


def normalize_user_id(user_id: str) -> str:
    """Return `user_id` in lower case if it is an email address, that is, if it contains "@"."""
    return user_id.lower() if "@" in user_id else user_id
