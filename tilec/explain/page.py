"""An explanation as one HTML page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from tilec.explain import tables
from tilec.explain.facts import BufferFacts, KernelFacts, ProgramFacts, Span
from tilec.explain.html import document, figure, folded, header, html_table, line_link, prose, section
from tilec.explain.listing import linked_source
from tilec.explain.speed.facts import KernelSpeed, Speed
from tilec.explain.speed.page import loop_tables, overview, timeline_chart
from tilec.hardware.tmem import COLUMNS
from tilec.layout.pictures import draw
from tilec.markup import Content, tag


def explanation_page(explanation: ProgramFacts, speed: Speed) -> str:
    home, kernels = explanation.loc.file, explanation.kernels
    suffixes = [f" ({number})" if len(kernels) > 1 else "" for number in range(1, len(kernels) + 1)]
    sections = [section("Speed", overview(speed, explanation.target, home))]
    for kernel, details, suffix in zip(kernels, speed.kernels, suffixes, strict=True):
        if details.timeline:
            sections.append(section("Timeline" + suffix, timeline_chart(details.timeline)))
        sections.append(section("Launch" + suffix, _figures(kernel, details)))
    sections.append(section("Source", linked_source(explanation, speed.findings)))
    if explanation.remarks:
        notable, routine = (
            html_table(tables.decisions(x), home) for x in tables.notable_and_routine(explanation.remarks)
        )
        sections.append(section("Decisions", notable, folded("Routine decisions", routine) if routine else None))
    for kernel, details, suffix in zip(kernels, speed.kernels, suffixes, strict=True):
        sections += _sections(kernel, details, home, suffix)
    options = "".join(f", {name}={value}" for name, value in explanation.options.items())
    top = header(explanation.name, f"{explanation.loc}, compiled for {explanation.target}{options}", sections)
    return document(f"{explanation.name} for {explanation.target}", top, tag("main", sections))


def _figures(kernel: KernelFacts, details: KernelSpeed) -> Element:
    facts, used = tables.summary(kernel), kernel.resources
    worst = max((access.ways or 1 for access in kernel.accesses), default=1)
    unknown = sum(access.ways is None for access in kernel.accesses)
    figures = [
        (
            "threads",
            facts["threads"],
            f"grid {facts['grid']}" + (f", clusters of {facts.get('cluster')}" if "cluster" in facts else ""),
            False,
        ),
        (
            "shared memory",
            f"{kernel.shared_bytes / 1024:.0f} KiB" if kernel.shared_bytes >= 1024 else facts["shared memory"],
            f"of {kernel.shared_limit // 1024} KiB",
            False,
        ),
    ]
    if "tensor memory" in facts:
        figures.append(("tensor memory", facts["tensor memory"], f"of {COLUMNS}", False))
    if used:
        live = details.live_registers
        shares = ", ".join(
            f"{role.name} " + (f"{live[role.name]} live of " if role.name in live else "") + str(role.registers)
            for role in kernel.roles
            if role.registers
        )
        blocks = facts["occupancy"].partition(": ")[2]
        figures += [
            ("registers", facts["registers"], f"at launch; then {shares}" if shares else "per thread", False),
            ("spills", facts["spills"], "per thread" if used.spill_bytes else "", bool(used.spill_bytes)),
            ("occupancy", f"{used.occupancy:.0%}", f"{blocks}, by {facts['limited by']}", False),
        ]
    known = f"in {len(kernel.accesses) - unknown} accesses" + (f"; data decides {unknown} more" if unknown else "")
    figures.append(("bank conflicts", f"up to {worst}-way" if worst > 1 else "none", known, worst > 1))
    return tag("dl", (figure(*each) for each in figures), class_="figures")


def _sections(kernel: KernelFacts, details: KernelSpeed, home: str, suffix: str) -> Iterator[Element]:
    def table(made: tables.Table, titled: bool = False) -> list[Element]:
        parts = html_table(made, home)
        return ([tag("h3", made.title)] if titled and bool(parts) else []) + parts

    maps: list[Element] = []
    for title, unit, spans, limit in (
        ("Shared memory", "bytes", kernel.shared_memory, kernel.shared_limit),
        ("Tensor memory", "columns", kernel.tensor_memory, COLUMNS),
    ):
        if spans:
            maps += [tag("h3", title), _memory_map(spans, limit, unit), *table(tables.memory(title, unit, spans))]
    contents: dict[str, Sequence[Content]] = {
        "Hot loops": loop_tables(details.loops, home),
        "Operations": table(tables.operations(kernel)),
        "Layouts": [*_layouts(kernel, home), *table(tables.buffers(kernel), True)],
        "Banks": table(tables.accesses(kernel)),
        "Memory": maps,
        "Roles": [*table(tables.roles(kernel, details.live_registers)), *table(tables.stages(kernel), True)],
        "Instructions": table(tables.instructions(kernel)),
    }
    return (section(title + suffix, content) for title, content in contents.items() if content)


def _layouts(kernel: KernelFacts, home: str) -> list[Element]:
    """One picture serves all the buffers that look alike."""
    alike: defaultdict[tuple[object, ...], list[BufferFacts]] = defaultdict(list)
    for buffer in kernel.buffers:
        if buffer.form is not None and (picture := buffer._repr_svg_()) and max(buffer.form.shape, default=1) > 1:
            alike[buffer.scope, picture].append(buffer)
    cards = []
    for buffers in alike.values():
        first, drawn = buffers[0], draw(buffers[0].form)
        assert drawn is not None
        origins = (
            tag("li", tag("code", b.name), ", line ", line_link(b.decided_at, home), ": ", prose(b.reason))
            for b in buffers
        )
        title = tag("h3", ", ".join(buffer.name for buffer in buffers), tag("span", first.scope, class_="badge quiet"))
        caption = tag("figcaption", title, tag("p", first.layout), tag("ul", origins))
        cards.append(tag("figure", caption, tag("div", drawn.element, class_="scroll"), class_="card"))
    return cards


def _memory_map(spans: Sequence[Span], limit: int, unit: str) -> Element:
    """Buffers that alias lie in lanes below each other."""
    lanes: list[list[Element]] = []
    ends: list[int] = []
    for number, span in enumerate(spans):
        lane = next((at for at, end in enumerate(ends) if end <= span.start), len(ends))
        if lane == len(ends):
            lanes.append([])
            ends.append(0)
        ends[lane] = span.start + span.size
        place = f"left:{span.start / limit:.3%};width:{span.size / limit:.3%};--hue:{(210 + number * 137) % 360}"
        stages = [tag("i", f"{span.name}[{n}]" if span.stages > 1 else span.name) for n in range(span.stages)]
        is_wide = span.size / span.stages > limit / 40
        tip = f"{span.name}: {span.size:,} {unit} from {span.start:,}"
        lanes[lane].append(tag("div", stages if is_wide else None, style=place, title=tip))
    scale = tag("div", tag("span", "0"), tag("span", f"{max(ends):,} of {limit:,} {unit}"), class_="scale")
    return tag("div", (tag("div", lane, class_="lane") for lane in lanes), scale, class_="card map")
