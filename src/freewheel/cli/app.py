"""Registers the commands, in the order in which `--help` lists them."""

import typer

from freewheel.cli.subcommands import browsing, episodes, exporting, plan, scoring, training

app = typer.Typer(
    help="Train tool-using language models with asynchronous reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(training.train)
app.command()(training.resume)
app.command()(training.fork)
app.command(name="eval")(scoring.evaluate)
app.command()(scoring.compare)
app.command()(scoring.check)
app.command()(scoring.curate)
app.command()(plan.plan)
app.command()(browsing.tasks)
app.command()(scoring.rescore)
app.command()(exporting.export)
app.command()(episodes.episodes)
app.command()(browsing.dashboard)
app.command()(exporting.trace)
app.command()(training.init)
