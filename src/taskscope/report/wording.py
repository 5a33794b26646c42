"""Figures and findings in words."""

import math
import re
from collections.abc import Mapping
from typing import Any

Record = Mapping[str, Any]

MISSING = "-"
COST_NAMES = {
    "cost_measurements": "measurements",
    "cost_values": "detector values",
    "cost_photons": "photons",
    "cost_seconds": "seconds of computing",
}


def number(value: Any, form: str = ".3g") -> str:
    """A summary holds None for a missing value, and infinity as text."""
    if value is None or math.isnan(value := float(value)):
        return MISSING
    return format(value, form)


def cost(value: Any) -> str:
    return number(value, ",.0f" if value is not None and 100 <= value < 1e7 else ".3g")


def percent(value: float | None) -> str:
    return number(value and 100 * value, ".1f")


def change(drop: float | None) -> str:
    """A drop in accuracy, as a signed change in points."""
    return number(drop and -100 * drop, "+z.1f")


def setting_name(key: str) -> str:
    return COST_NAMES.get(key, "NA" if key == "na" else key)


def goal_text(goal: Record) -> str:
    metric = goal["metric"].replace("_", " ")
    if "min_accuracy" in goal:
        return f"reaches {100 * goal['min_accuracy']:g} % {metric}"
    points = 100 * goal["max_accuracy_drop"]
    return f"stays within {points:g} point{'s' * (points != 1)} of clean {metric}"


def headline(trial: Record) -> str:
    """The answer in one sentence."""
    found = trial["recommendation"]
    goal, name = goal_text(found["goal"]), found["condition"]
    if name is None and found["closest"] is None:
        clean = trial["conditions"][0]["accuracy"]
        return f"There is no condition to choose from; {trial['model']} reads {percent(clean)} % of the clean images."
    if name is None:
        return f"No condition {goal}." if found["verdict"] == "none" else f"We can't tell whether any condition {goal}."
    key = found["goal"]["cost"]
    cheapest = f"the {'cheapest condition' if key in COST_NAMES else 'condition with the lowest ' + setting_name(key)}"
    if found["verdict"] == "met":
        return f"Use {name}: it is {cheapest} that {goal}."
    if found["verdict"] == "cannot-tell":
        return f"Probably {name}: it is {cheapest} that {goal} in validation, but the test can't tell for certain."
    return f"The validation images point to {name}, but the test images deny that it {goal}."


def evidence(trial: Record) -> str:
    """The figures behind the headline."""
    found = trial["recommendation"]
    if "accuracy" not in found:
        return ""
    key = found["goal"]["cost"]
    subject = f"The closest is {found['closest']}. With it" if found["closest"] else "With it"
    price = f"{setting_name(key)} {found['cost']:g}"
    if key in COST_NAMES:
        unit = re.sub(r"s\b", "", COST_NAMES[key]) if found["cost"] == 1 else COST_NAMES[key]
        price = f"{cost(found['cost'])} {unit} a sample"
    return (
        f"{subject}, at {price}, {trial['model']} reads {percent(found['accuracy'])} % of the test images against "
        f"{percent(found['clean_accuracy'])} % when clean: {change(found['drop'])} points "
        f"(95 % interval {change(found['drop_high'])} to {change(found['drop_low'])})."
    )


def answer(trial: Record) -> str:
    return " ".join(filter(None, (headline(trial), evidence(trial), fallback(trial))))


def fallback(trial: Record) -> str:
    """What to take where the pick is in doubt."""
    found = trial["recommendation"]
    if found["verdict"] == "met" or found["safer"] is None:
        return ""
    return f"A safer choice is {found['safer']}, which passed in validation with room to spare."


def equation(regression: Record) -> str:
    """The paper's regression, with accuracy in per cent."""
    terms = [(100 * regression[f"{key}_coefficient"], key.upper()) for key in ("psnr", "ssim")]
    written = "".join(f" {'-' if value < 0 else '+'} {abs(value):.3g} {name}" for value, name in terms)
    return f"accuracy in % = {100 * regression['intercept']:.3g}{written}"


def f_test(regression: Record) -> str:
    return (
        f"F(2, {regression['rows'] - 3}) = {number(regression['f_statistic'])}, p = {number(regression['p_value'])}, "
        f"R squared = {number(regression['r_squared'], '.3f')}; "
        f"leave-one-out RMSE {percent(regression['leave_one_out_rmse'])} points over {regression['rows']} conditions"
    )
