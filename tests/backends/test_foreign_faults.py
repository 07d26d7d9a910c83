import pytest

import kimi_ref
from kimi_ref.backends import Options
from kimi_ref.backends.transformers import TransformersBackend
from kimi_ref.parity.probes.combined import probing_inputs
from kimi_ref.parity.run.taps import tap_table
from tests.backends.foreign_faults import FAULTS

pytestmark = pytest.mark.parity


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_outside_the_catalogue_is_located_and_not_misnamed(name, precision):
    fault = FAULTS[name]
    model = kimi_ref.load(f"{fault.release}-tiny")
    backend = TransformersBackend(model, options=Options(precision=precision))
    fault.plant(backend.network)
    inputs, table = probing_inputs(model.config), tap_table(model.config)
    taps = backend.run(inputs)
    standard = {name: value for name, value in taps.items() if table[name].standard}

    for dump, expected in [(standard, fault.standard_tap), (taps, fault.exact_tap)]:
        report = kimi_ref.diff(model, inputs | dump)
        assert (report.first_failure, report.diagnosis) == (expected, []), str(report)
        assert report.pattern
