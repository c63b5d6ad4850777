"""Deep-copies a model with its optimizer in the middle of an epoch, and then trains both."""

# group: copying

import copy

import _tiny

population = [_tiny.setup()]
for number, batch in enumerate(copy.copy(_tiny.loader(24))):
    if number == 8:
        population.append(copy.deepcopy(population[0]))
        population[1][1].param_groups[0]["lr"] = 0.05
    for model, optimizer in population:
        _tiny.train_on(model, optimizer, batch)
for model, _ in population:
    _tiny.print_weights(model)
