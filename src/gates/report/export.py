"""The checkpoint that a run wrote, and the commands that take it further."""

from gates.report.document import Command, Paragraph, Section, Span
from gates.results.export import Export


def export_section(export: Export) -> Section:
    formats = ", ".join(f"{count} in {name}" for name, count in export["formats"].items())
    contents = f" holds {export['bytes'] / 2**20:,.1f} MiB. Its matrices: {formats}."
    return Section(
        "Exported",
        [
            Paragraph([Span(export["path"], "code"), contents]),
            Command("Serve it", export["serve_command"]),
            Command("Gate that server", export["gate_command"]),
        ],
    )
