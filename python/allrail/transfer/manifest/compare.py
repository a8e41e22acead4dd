"""Compares a source's tensors and constants with a target's.

Each function describes the first difference, or returns an empty string.
"""

from allrail.transfer.manifest.schema import CLASS_KEY, Constant, View


def find_view_mismatch(remote: list[View], local: list[View]) -> str:
    if remote == local:
        return ""
    remote_names, local_names = ({view.name for view in views} for views in (remote, local))
    if mismatch := find_name_mismatch(remote_names, local_names, "tensor"):
        return mismatch
    pairs = list(zip(remote, local, strict=False))
    for field in ("dtype", "shape", "strides"):
        for source, target in pairs:
            if source.name == target.name and getattr(source, field) != getattr(target, field):
                return (
                    f"{target.name!r} has {field} {getattr(source, field)} at the source and"
                    f" {getattr(target, field)} here"
                )
    names = (target.name for source, target in pairs if source != target)
    return f"{next(names, 'a tensor')!r} is tied to or overlaps other tensors on one side only"


def find_name_mismatch(remote: set[str], local: set[str], noun: str) -> str:
    return "; ".join(
        f"the {noun} {min(names)!r}{f' and {len(names) - 1} more' * (len(names) > 1)} {side}"
        for names, side in ((remote - local, "at the source only"), (local - remote, "here only"))
        if names
    )


def find_constant_mismatch(
    remote: dict[str, Constant], local: dict[str, Constant], *, is_same_shard: bool
) -> str:
    if remote == local:
        return ""
    # A mapping such as a state dict has no attributes to compare with those of a Module.
    is_same_structure = is_same_shard and (CLASS_KEY in remote) == (CLASS_KEY in local)
    for name in sorted(remote.keys() | local.keys()):
        source, target = remote.get(name), local.get(name)
        if source and target:
            is_comparable = is_same_shard or not (source.is_per_shard or target.is_per_shard)
            if source.text == target.text or not is_comparable:
                continue
        elif not (is_same_structure and (source or local[name]).is_required):
            continue
        source_text, target_text = (each.text if each else "absent" for each in (source, target))
        return f"{name!r} is {source_text} at the source and {target_text} here"
    return ""
