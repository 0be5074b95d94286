"""Rules."""


def through_jaxdecomp(builder, x, kind, dims, result):  # type: ignore[no-untyped-def]
    return None
