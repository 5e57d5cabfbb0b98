"""The implementation of scripts/update-docs."""

import functools
from difflib import SequenceMatcher
from pathlib import Path

import click
import manual


def select_lines(excerpt, output):
    """Replace each line of `excerpt` with a line of `output`, in order, maximising their total similarity."""
    old_lines = excerpt.splitlines()
    new_lines = [line.rstrip() for line in output.splitlines() if line.strip()]

    @functools.cache
    def align_lines(old_index, new_index):
        if old_index == len(old_lines):
            return 0, ()
        old_line = old_lines[old_index]
        skip_score, skip_lines = align_lines(old_index + 1, new_index)
        if not old_line.strip():
            return skip_score, ("", *skip_lines)
        candidates = [(skip_score, skip_lines)]
        for index in range(new_index, len(new_lines)):
            score, lines = align_lines(old_index + 1, index + 1)
            candidates.append(
                (score + compute_similarity(old_line, new_lines[index]), (new_lines[index], *lines))
            )
        return max(candidates, key=lambda candidate: candidate[0])

    return "".join(f"{line}\n" for line in align_lines(0, 0)[1])


@functools.cache
def compute_similarity(old_line, new_line):
    """Score two lines. A table row's first word identifies it, so an equal first word adds 1."""
    has_same_key = old_line.split()[0] == new_line.split()[0]
    return has_same_key + SequenceMatcher(None, old_line, new_line).ratio()


def update_page(page, print_only):
    markdown = page.read_text(encoding="utf-8")
    updated = manual.render_command_page() if page == manual.COMMAND_PAGE else markdown
    examples = manual.parse_examples(updated)
    if print_only or any(example.expected for example in examples):
        results = list(zip(examples, manual.run_examples(examples), strict=True))
        if print_only:
            for example, output in results:
                click.echo(f"```{example.language}\n{example.code}```\n\n```text\n{output}```\n")
            return
        for example, output in reversed(results):  # so that earlier offsets stay valid
            if manual.find_missing_lines(example.expected, output):
                start, end = example.expected_offset, example.expected_offset + len(example.expected)
                updated = updated[:start] + select_lines(example.expected, output) + updated[end:]
    if updated != markdown:
        if page.read_text(encoding="utf-8") != markdown:
            raise click.ClickException(f"{page} changed while its examples ran; run this again")
        page.write_text(updated, encoding="utf-8")
        click.echo(f"Updated {page}")


@click.command()
@click.argument("pages", nargs=-1, type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option(
    "--print", "print_only", is_flag=True, help="Print each example's full output, and write nothing."
)
def update_docs(pages, print_only):
    """Regenerate docs/commands.md and the outdated output blocks of PAGES (default: every page).

    A block stays an excerpt: each line becomes the most similar line of the real output. Review the diff.
    """
    for page in pages or manual.PAGES:
        update_page(page, print_only)


if __name__ == "__main__":
    update_docs(prog_name="scripts/update-docs")
