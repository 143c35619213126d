"""The Grafana dashboard's form. tests/broker/test_monitoring.py runs its queries."""

import json
import subprocess
from pathlib import Path

import pytest

from loadtest import servers
from tests.support import ROOT

pytestmark = pytest.mark.slow

_DECLARATION = """
import type { Dashboard } from "@grafana/schema/dist/types/raw/dashboard/x/types.gen";
// JSON has the values of the enums, where TypeScript asks for their members.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
export const dashboard: Json<Dashboard> =
"""


def test_the_dashboard_matches_grafanas_schema(need, tmp_path):
    """Grafana publishes its schema as TypeScript's types, so the compiler is the validator."""
    node, text = need("node"), (ROOT / "deploy/grafana.json").read_text()
    compiler = Path(servers.node_modules("typescript@7.0.2"), "typescript/bin/tsc")
    schema = Path(servers.node_modules("@grafana/schema@13.2.3"), "@grafana/schema")
    options = {"strict": True, "noEmit": True, "paths": {"@grafana/schema/*": [f"{schema}/*"]}}
    (tmp_path / "tsconfig.json").write_text(json.dumps({"compilerOptions": options}))
    faulty = {
        "unknown_field.ts": text.replace('"gridPos"', '"gridPosition"', 1),
        "wrong_type.ts": text.replace('"w": 6', '"w": "6"', 1),
        "unknown_value.ts": text.replace('"type": "query"', '"type": "question"', 1),
    }
    for name, content in {"dashboard.ts": text, **faulty}.items():
        (tmp_path / name).write_text(_DECLARATION + content)
    done = subprocess.run([node, compiler], cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if "error TS" in line]
    assert {line.partition("(")[0] for line in errors} == faulty.keys(), done.stdout + done.stderr
