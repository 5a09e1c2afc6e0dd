import pytest

import thinwire_link
from thinwire_link.common.errors import InputError
from thinwire_link.common.notation import parse_call


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("none", ("none", {})),
        ("  topk ( k = 6 , ) ", ("topk", {"k": 6})),
        ("round-robin", ("round-robin", {})),
        ("a.b:C(x=-1e-3, y='z', on=true)", ("a.b:C", {"x": -0.001, "y": "z", "on": True})),
    ],
)
def test_parses(text, expected):
    assert parse_call(text) == expected


@pytest.mark.parametrize(
    "text",
    ["", "a b", "a(8)", "a(x=1", "a(x=1, x=2)", "a(**{})", "a(x=1)(y=2)", "a(x=2**9)", "a()+b()"],
)
def test_refuses_what_is_not_the_notation(text):
    with pytest.raises(InputError, match="is not of the form"):
        parse_call(text)


def test_never_evaluates(tmp_path):
    with pytest.raises(InputError):
        parse_call(f"a(x=open('{tmp_path}/made', 'w'))")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("uniform(bits=0)", "bits: should be greater than or equal to 1"),
        ("uniform(bits=33)", "bits: should be less than or equal to 32"),
        ("uniform(bits=2.5)", "bits: should be a valid integer"),
        ("uniform(bit=8)", "uniform takes bits"),
        ("unifrom", "did you mean 'uniform'"),
        ("topk", "either k or fraction"),
        ("topk(k=1, fraction=0.5)", "either k or fraction"),
        ("no_such_module:f", "cannot import 'no_such_module'"),
        ("tests.own:absent", "has no function or class 'absent'"),
        ("tests.own:fixed(rounds=1)", "a codec needs encode"),
    ],
)
def test_errors_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        thinwire_link.parse(text)
