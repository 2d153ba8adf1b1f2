"""Prints the mutation test's table and its survivors' reasons: python -m tests.mutation [part of a kernel's name]."""

import collections
import sys

from tests.mutation.subjects import SUBJECTS
from tests.mutation.verdicts import verdicts

print("| Kernel | Mutants | Reported | Harmless | Missed |\n|---|---|---|---|---|")
everything = []
for name in (name for name in SUBJECTS if "".join(sys.argv[1:]) in name):
    found = verdicts(name)
    everything += found
    reported, harmless = sum(bool(v.report) for v in found), sum(bool(v.reason and not v.report) for v in found)
    print(f"| {name} | {len(found)} | {reported} | {harmless} | {len(found) - reported - harmless} |", flush=True)

reported, harmless = sum(bool(v.report) for v in everything), sum(bool(v.reason and not v.report) for v in everything)
totals = ("All", len(everything), reported, harmless, len(everything) - reported - harmless)
print("|", " | ".join(f"**{total}**" for total in totals), "|")

print("\n| Reports | Kind |\n|---|---|")
for kind, count in collections.Counter(type(v.report).__name__ for v in everything if v.report).most_common():
    print(f"| {count} | `{kind}` |")

print("\n| Survivors | Reason |\n|---|---|")
for reason, count in collections.Counter(v.reason for v in everything if v.reason and not v.report).most_common():
    print(f"| {count} | {reason} |")

for verdict in everything:
    if bool(verdict.report) == bool(verdict.reason):
        print(f"\nDisputed: {verdict.mutant}\n{verdict.reason or 'No reason.'}\n{verdict.report or 'No report.'}")
