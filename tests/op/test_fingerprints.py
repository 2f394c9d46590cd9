"""The digests by which a saved program knows an op's rules."""

from dlbridge._op.fingerprint import fingerprint

RULES = {
    "lambda x: x": "f7216e62b6c65dcf",
    "lambda a, b: Spec(a.dtype, a.shape + b.shape)": "f47ef27ed629c464",
    "lambda inputs, y, grad: (2 * inputs[0] * grad,)": "6df60122139541f7",
    "lambda inputs, y, grad, by=0.5: (scale(grad, by=by) / -y.sum(0), None)": "524916e5d4da4ff1",
    "(lambda factor: lambda inputs, y, grad: (factor * grad,))(-1.0)": "d3412efa9537ee6f",
}


def digest_of(source):
    return fingerprint(eval(source, {})).digest


def test_a_simple_rule_has_one_digest_in_every_version_of_python():
    assert {source: digest_of(source) for source in RULES} == RULES


def test_rules_that_differ_have_different_digests():
    bodies = (
        "a + b; a - b; b - a; a * 2; a * 2.0; a * 3; a.t(); a.T; f(a); g(a); f(a, b); f(a, k=b)"
    )
    bodies += "; f(f(a), b); f(f(a, b)); a[1:]; a[:1]; a < b; a > b; a if b else 0; a and b; a or b"
    bodies += "; [2 * x for x in a]; [3 * x for x in a]; -a; ~a; (a,); a"
    digests = [digest_of(f"lambda a, b: {body}") for body in bodies.split("; ")]
    assert len(set(digests)) == len(digests)


def test_cycles_and_large_values_end():
    def rule():
        return rule, cycle, large

    cycle = []
    cycle += [cycle, cycle]
    large = None
    assert fingerprint(rule).is_complete
    large = [list(range(1000))] * 1_000_000
    assert not fingerprint(rule).is_complete
