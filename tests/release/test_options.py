"""An option is declared once, and every way in takes it, documents it and validates it."""

import inspect
import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import finalizer
from finalizer import InputError
from finalizer.base.arguments import whole_number
from finalizer.base.options import option, takes
from finalizer.cli.common import command
from finalizer.release.options.commands import FinalizeArguments, PublishArguments
from finalizer.rewrite.options import PlanOptions, RewriteChoices, RewriteOptions

pytestmark = pytest.mark.quick

REWRITERS = ["finalize", "export_model", "export_estimator", "FinalizeCallback", "FinalizeExporter"]


class WithRounds(PlanOptions):
    rounds: int = option("Repeat `exact` rules.", default=2, accepts=whole_number(1), metavar="N")


def test_one_declaration_gives_a_keyword_its_documentation_and_its_validation():
    @takes(WithRounds)
    def function(given):
        """Counts."""
        return given.rounds

    assert (function(), function(rounds=5)) == (2, 5)
    assert inspect.signature(function).parameters["rounds"].default == 2
    assert "rounds: Repeat `exact` rules." in function.__doc__
    with pytest.raises(InputError, match=r"--rounds \(rounds=\) takes a whole number of 1 or more"):
        function(rounds=0)


def test_one_declaration_gives_a_flag_and_only_flags_that_were_typed_are_passed_on():
    app = typer.Typer(rich_markup_mode=None)

    @app.command()
    @command(WithRounds)
    def count(call):
        typer.echo(json.dumps(call.given(WithRounds)))

    def run(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout

    assert "Repeat --exact rules." in run("--help")
    assert json.loads(run("")) == {}
    given = json.loads(run("--rounds 2 --exact --force a --force b --max-growth 1kB"))
    assert given == {"rounds": 2, "exact": True, "force": ["a", "b"], "max_growth_bytes": 1000}


@pytest.mark.parametrize("name", REWRITERS)
def test_everything_that_rewrites_takes_every_option_of_a_rewrite(name):
    assert set(inspect.signature(getattr(finalizer, name)).parameters) > set(RewriteChoices.OPTIONS)


@pytest.mark.parametrize("name", [*REWRITERS, "inspect", "verify", "publish", "compare", "bench"])
def test_a_mistyped_keyword_is_refused_with_the_nearest(name):
    with pytest.raises(InputError, match=r"Unknown option 'imputs'\. Did you mean 'inputs'"):
        getattr(finalizer, name)(imputs=None)


def test_what_the_library_sets_itself_is_no_keyword():
    with pytest.raises(InputError, match="Unknown option 'declared'"):
        finalizer.finalize("a", "b", declared=("x",))


@pytest.mark.parametrize(
    ("arguments", "message"), [(["a"], "destination"), (["a", "b", None, "auto"], "too many")]
)
def test_a_wrong_number_of_arguments_is_a_type_error(arguments, message):
    with pytest.raises(TypeError, match=rf"finalize\(\).*{message}"):
        finalizer.finalize(*arguments)


def test_values_from_a_file_fill_the_same_objects():
    stored = json.loads('{"force": ["a", "b"], "exact": true, "tolerances": {"y": 0.1}}')
    given = FinalizeArguments.of({"source": "a", "destination": "b", **stored})
    assert given.to(RewriteOptions) == RewriteOptions(exact=True, force=iter("ab"))
    assert given.checks.tolerances == {"y": 0.1}


@pytest.mark.parametrize("value", ["False", None, 2, np.ones(2)])
def test_only_a_truth_value_turns_the_check_on_or_off(value):
    assert PublishArguments("a", "b", verify=np.False_).checks is None
    with pytest.raises(InputError, match="verify takes True or False"):
        PublishArguments("a", "b", verify=value)


def test_switches_of_one_option_exclude_each_other(cli):
    result = cli("publish", "a", "b", "--no-warmup", "--real-warmup")
    assert result.exit_code == 2 and "contradict each other" in result.stderr
