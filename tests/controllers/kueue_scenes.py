"""How each scene of play_kueue.py must end, live and in a replay of its recording."""

OUTCOMES = {
    "plain": ["served"],
    "deployment": ["served"],
    "borrow": ["served"],
    "quota-alone": ["served"],
    "two-victims": ["served", "served"],
    "no-retry": ["missed: not_retried"],
    "vip": ["withheld: priority"],
    "rival": [],
    "hold": [],
    "strict": [],
    "over-quota": [],
    "no-host-level": [],
}


def outcomes(actions):
    """By scene. A decision with no end shows as `planned`."""
    last = {}
    for each in actions:
        if each["type"] in ("warned", "planned", "withheld", "served", "missed"):
            why = f": {each['reason']}" * (each["type"] in ("withheld", "missed"))
            last[each["namespace"], each["spell"]] = each["type"] + why
    return {name: [told for (scene, _), told in last.items() if scene == name] for name in OUTCOMES}
