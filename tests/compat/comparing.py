"""What today's answer has lost or changed, beside the old release's. It may add keys."""

# These hold times, random names, process ids or prose, so only their keys and types must agree.
VARYING = {
    "age", "silence", "time", "expires_in", "user_pid", "version", "reason", "reserved_at",
    "reserved_until", "drained_at", "drained_until", "recent", "waited", "elapsed",
}  # fmt: skip


def shape(value, path=""):
    """The path and type of everything in a JSON value. The entries of an array share a path."""
    found = {path}
    if value is not None:
        found.add(f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}")
    if isinstance(value, dict):
        found.update(*(shape(inner, f"{path}.{key}") for key, inner in value.items()))
    elif isinstance(value, list) and not path.endswith(".notes"):  # Prose, which may be left out.
        found.update(*(shape(inner, f"{path}[]") for inner in value))
    return found


def lost_keys(old, new, path=""):
    return [f"lacks {entry}" for entry in sorted(shape(old, path) - shape(new, path))]


def changes(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict):
        found = []
        for key, inner in old.items():
            if key not in new:
                found.append(f"lacks {path}.{key}")
            else:
                compare = lost_keys if key in VARYING else changes
                found += compare(inner, new[key], f"{path}.{key}")
        return found
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [one for index, pair in pairs for one in changes(*pair, f"{path}[{index}]")]
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
