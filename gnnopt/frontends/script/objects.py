"""Lets the interpreter call scripted functions and modules."""

from typing import Any

import torch

from gnnopt.capture.front_end import FrontEnd
from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.signals import MISSING, Raised
from gnnopt.compat import script
from gnnopt.compat.modules import BUFFERS
from gnnopt.frontends.script.walk import call_script


class Scripts(FrontEnd):
    modules = ("gnnopt.frontends.script",)

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer = self.tracer
        if type(function.value if isinstance(function, Ref) else function) in script.FUNCTIONS:
            return call_script(tracer, tracer.pin(function), args, kwargs)
        owner = args[0].value if function is getattr and isinstance(args[0], Ref) else None
        # A module keeps a method once it has been asked for, so its own code would take two paths.
        if issubclass(type(owner), torch.jit.ScriptModule) and script.has_method(owner, name := tracer.pin(args[1])):
            return tracer.reader.read("getattr({0}, {1})", args[0], name, path=f"{args[0].path}.{name}")
        return MISSING

    def follow_function(self, module: str, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if (module, name) != script.GET_ATTRIBUTE:
            return MISSING
        tracer, owner, attribute = self.tracer, args[0], self.tracer.pin(args[1])
        if not tracer.reader.expect("hasattr({0}, {1})", owner, attribute):
            raise Raised(AttributeError(f"{tracer.type_of(owner).__name__!r} object has no attribute {attribute!r}"))
        found = tracer.reader.read("getattr({0}, {1})", owner, attribute)
        found.home = BUFFERS * script.is_weight(owner.value, attribute)
        return found
