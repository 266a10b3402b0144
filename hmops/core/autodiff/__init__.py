"""Every derivative of every op.

`autograd_kernel` is what torch calls. It asks the op's `Derivatives`, of which there is one kind for each kind of op:

    reference       differentiates a plain-torch rule, for whatever no other rule gives
    first_order     calls the op's backward primitive, and its `jvp` rule if it has one
    second_order    differentiates those by the `jvp` and `hvp` rules
    composite       runs rules that are made of calls to other ops
    opaque          calls a `custom_vjp`'s backward, and refuses all else

`backward_primitive` and `tangent_primitives` build the primitives that those call.
"""
