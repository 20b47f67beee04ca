"""Which of a decoder's tensors a recipe changes."""

from viva_jax.models.config import EMBEDDING, HEAD, Config
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.rules import RecipeSpec, Rules


def tensor_recipes(config: Config, recipe: RecipeSpec | None) -> dict[str, Recipe]:
    """The recipe of each tensor that is to change, by its name in a checkpoint.

    A catch-all covers every linear layer, an untied head among them. The embedding and a tied
    head change only if a rule names them. If the result for a tied config has "lm_head.weight",
    the head is to be untied, and made from the embedding.

    Raises:
        ValueError: If a rule matches nothing.
    """
    if recipe is None:
        return {}
    rules = Rules(recipe)
    shapes = config.tensor_shapes()
    table, head = f"{EMBEDDING}.weight", f"{HEAD}.weight"
    # Rules see the module's paths, as they do in `viva_jax.nn.compress`.
    paths = {n: n.replace(".weight", ".kernel") for n, s in shapes.items() if len(s) == 2}
    paths |= {table: f"{EMBEDDING}.embedding", head: f"{HEAD}.kernel"}
    # A rule may also spare what would never change, such as the norms.
    spared = [n for n in shapes if rules.pattern_for(n) and rules.recipe_for(n) is None]
    rules.require_matches([*paths.values(), *spared])

    chosen = {name: rules.recipe_for(path) for name, path in paths.items()}
    if not rules.names(paths[table]):
        chosen[table] = None
    if config.tie_word_embeddings:
        apart = rules.names(paths[head]) and chosen[head] != chosen[table]
        chosen[head] = (chosen[head] or Recipe()) if apart else None
    return {name: value for name, value in chosen.items() if value is not None}
