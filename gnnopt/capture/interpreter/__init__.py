"""Runs Python's bytecode without touching anything outside the call, and writes down all that it reads.

    def forward(self, x):                    v3 = v0.__dict__;  v4 = v3['scale']
        if self.scale > 1:                   if (v4 > 1) is not True: miss
            self.last = x                    a pending write of v1 to v3['last']
            print(x)                         an opaque call, which ends the plan

Whatever existed before the call is a `Ref`, which can be passed round for free and is guarded when it is looked at.
What the call makes itself is an ordinary object. Native code runs here only if it has a model; any other call is
opaque: it is made for real, on every call, and all that was read before it is read again.

Nothing in this package knows of torch.
"""
