"""The commands that compare, tune and report."""

import typer

app = typer.Typer()
