"""Dies of an exception in backward, under an optimizer's closure, and its traceback is compared."""

# group: endings
# exit: 1

import _tiny


def explode(gradient):
    raise OverflowError("the gradient is too large")


model, optimizer = _tiny.setup()
for number, batch in enumerate(_tiny.loader()):
    if number == 30:
        _tiny.print_weights(model)
        model[0].weight.register_hook(explode)
    optimizer.step(lambda batch=batch: _tiny.loss_of(model, batch).backward())
