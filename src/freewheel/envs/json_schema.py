"""Checks a call's arguments against a JSON schema."""

from typing import Any

OTHER_NAMES = "additionalProperties unevaluatedProperties patternProperties allOf anyOf oneOf if $ref".split()


class ArgumentSchema:
    """Checks the arguments of a tool that has a JSON schema and no type hints: one from MCP or `add_tool`."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        # They are slow to import, and most environments have only typed methods.
        from jsonschema.validators import validator_for
        from referencing import Registry

        self._parameters = parameters
        # With a registry of its own it fetches no schema that a `$ref` names.
        self._validator = validator_for(parameters)(parameters, registry=Registry())

    @property
    def names(self) -> set[str]:
        return set(self._parameters["properties"])

    @property
    def allows_other_names(self) -> bool:
        """Whether it says anything about arguments beyond its `properties`."""
        return not self._parameters.keys().isdisjoint(OTHER_NAMES)

    def check_itself(self) -> None:
        """Raises ValueError if it is no valid schema."""
        from jsonschema import SchemaError

        try:
            self._validator.check_schema(self._parameters)
        except SchemaError as error:
            raise ValueError(_describe(error)) from None

    def check(self, arguments: dict[str, Any]) -> None:
        """Raises ValueError with a message for the model."""
        problems = [_describe(error) for error in self._validator.iter_errors(arguments)]
        if problems:
            raise ValueError("; ".join(problems))


def _describe(error: Any) -> str:
    place = ".".join(map(str, error.path))
    return f"{place}: {error.message}" if place else str(error.message)
