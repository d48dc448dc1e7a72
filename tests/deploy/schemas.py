"""Offline validation against the schemas that ship with dask-kubernetes and kubernetes-validate."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml


def _forbid_unknown_fields(schema):
    """Return a copy of `schema` that rejects unknown fields, which an API server would silently drop."""
    if not isinstance(schema, dict):
        return schema
    strict_schema = {key: _forbid_unknown_fields(value) for key, value in schema.items() if key != "properties"}
    if "properties" in schema:
        strict_schema["properties"] = {
            name: _forbid_unknown_fields(member) for name, member in schema["properties"].items()
        }
        strict_schema.setdefault("additionalProperties", False)
    return strict_schema


@cache
def _load_operator_schema(kind):
    package = find_spec("dask_kubernetes") or pytest.skip("dask-kubernetes is absent")
    (file,) = Path(package.origin).parent.glob(f"operator/deployment/helm/*/crds/{kind.lower()}.yaml")
    (version,) = yaml.load(file.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    return _forbid_unknown_fields(version["schema"]["openAPIV3Schema"]["properties"]["spec"])


def validate_resource(resource):
    if resource["apiVersion"] == "kubernetes.dask.org/v1":
        pytest.importorskip("jsonschema").Draft4Validator(_load_operator_schema(resource["kind"])).validate(
            resource["spec"]
        )
    else:
        pytest.importorskip("kubernetes_validate").validate(resource, "1.33", strict=True)
