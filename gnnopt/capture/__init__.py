"""Turns one call of a model into plans: each is guards, a program, and what then happens outside.

    def forward(self, x, index):
        h = self.first(x, index)          plan 1: its program gives h and h.sum()
        print(h.sum())                            and it ends with this call, made for real
        return self.second(h, index)      plan 2: its program gives the result

Python is interpreted (`interpreter`), and the tensor operators that it calls run on fake tensors (`recorder`).
"""
