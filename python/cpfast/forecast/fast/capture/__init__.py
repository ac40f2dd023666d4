"""Any Fourier operator on the kernels, recognised by the torch functions that it calls.

The model's own code runs at every step. Calls that a rule knows are deferred into a graph, and when
a value is needed, the graph behind it is lowered to the kernels.

Deferring is safe because the graph and the model never share memory. So it does not matter what
the model writes to, or by what means. `copies` guards the way in, and `placeholders` the way out.
"""
