"""A compiled call as plain data. Capture makes plans, and `compile`, the cache, `load` and `shard` all run them.

    def forward(self, x, index):              checks     v3 = v0.__self__;  v4 = v3.__dict__["scale"];  v4 == 2;  ...
        self.last = self.conv(x, index)       programs   the tensor work, in a variant for each kind of graph
        return self.last * self.scale         writes     v3.__dict__["last"] = made[0];  the result is made[1]

A plan that ends with an opaque call has others `following` it. `encoding` and `decoding` store all of this.
"""
