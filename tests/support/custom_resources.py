"""Checks a Kubernetes object against its CustomResourceDefinition, as strict field validation does.

Rules in CEL, and what an operator checks after the API server, are not covered.
"""

from collections import Counter

from jsonschema import Draft4Validator, ValidationError, validators


def _known_properties(validator, properties, instance, schema):
    """JSON Schema allows any further field. Kubernetes refuses it, or silently drops it."""
    yield from Draft4Validator.VALIDATORS["properties"](validator, properties, instance, schema)
    if isinstance(instance, dict) and not schema.get("x-kubernetes-preserve-unknown-fields"):
        for name in instance.keys() - properties.keys():
            yield ValidationError(f"unknown field {name!r}")


def _required_without_default(validator, required, instance, schema):
    """The API server fills in defaults before it validates."""
    needed = [name for name in required if "default" not in schema.get("properties", {}).get(name, {})]
    yield from Draft4Validator.VALIDATORS["required"](validator, needed, instance, schema)


def _unique_keys(validator, keys, instance, schema):
    items = [item for item in instance if isinstance(item, dict)] if isinstance(instance, list) else []
    counts = Counter(tuple(str(item.get(key)) for key in keys) for item in items)
    for key, count in counts.items():
        if count > 1:
            yield ValidationError(f"duplicate entry {key}")


StrictValidator = validators.extend(
    Draft4Validator,
    {
        "properties": _known_properties,
        "required": _required_without_default,
        "x-kubernetes-list-map-keys": _unique_keys,
    },
)
# A definition leaves this out, since the API server has it built in. These are the fields that users write.
TEXTS = {"type": "object", "additionalProperties": {"type": "string"}}
METADATA = {
    "type": "object",
    "required": ["name"],
    "properties": {
        "name": {"type": "string", "pattern": r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"},
        "namespace": {"type": "string"},
        "labels": TEXTS,
        "annotations": TEXTS,
    },
}


def problems_of(resource, definition):
    """Each is the path of a field, and what is wrong with it."""
    spec = definition["spec"]
    served = {f"{spec['group']}/{entry['name']}": entry for entry in spec["versions"] if entry["served"]}
    if resource.get("apiVersion") not in served:
        return [f"$.apiVersion: not one of {', '.join(served)}"]
    schema = served[resource["apiVersion"]]["schema"]["openAPIV3Schema"]
    built_in = {"kind": {"enum": [spec["names"]["kind"]]}, "metadata": METADATA}
    schema = schema | {"properties": schema["properties"] | built_in, "required": [*built_in, "spec"]}
    return [f"{error.json_path}: {error.message}" for error in StrictValidator(schema).iter_errors(resource)]
