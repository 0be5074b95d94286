"""Reads the text of a compiled program."""

import re

COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\(")


def unordered_collectives(hlo):
    """The pairs of instructions that communicate, of which one has bodies and neither needs the other."""
    pairs, communicating = [], set()
    # A computation is printed before those that call it, and an instruction before those that read it.
    for computation, body in re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.M | re.S):
        ancestors, has_bodies = {}, {}
        for name, text in re.findall(r"%(\S+) = (.*)", body):
            named = re.findall(r"%([\w.-]+)", text.partition("control-predecessors")[0])
            ancestors[name] = set().union(*(ancestors.get(each, ()) for each in named))
            calls = not communicating.isdisjoint(named)
            if calls or COLLECTIVE.search(text):
                pairs += [(x, name) for x in has_bodies if x not in ancestors[name] and (calls or has_bodies[x])]
                has_bodies[name] = calls
                ancestors[name].add(name)
        if has_bodies:
            communicating.add(computation)
    return pairs
