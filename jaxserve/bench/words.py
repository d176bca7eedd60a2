"""Random text of a known length in tokens, made without a tokenizer."""

from collections.abc import Iterable

_TEXT = """
about after again air all also answer any area back bad bank base bed before best big black blue board body book
both box boy break bring build business call car care case cause change check child city class clear close cold
come common company control cost country course cover cut dark data day deal deep door down draw drive each early
east end even event every eye face fact fall family far fast father feel few field file find fire first five floor
food foot force form four free friend front full game get girl give glass good great green ground group grow half
hand hard head hear heart help here high history hold home hope hot hour house idea image job keep key kind king
know land large last late law lead learn leave left letter level life light line list little live long look love
low main make man many map mark market mean meet mind model money month morning mother move music name near need
never new news next night north note now number office often old open order other page paper park part party
past pay people person piece place plan play point power press price problem public question range rate read real
reason red report rest result right river road rock room round rule run same school sea second see send set short
show side sign simple size small song sound south space stand star start state step stone stop story street strong
study sun system table take talk team tell term test thing think three time today top town train tree true turn
two type under unit use value view voice walk wall war watch water way week west white whole wide wind window
woman word work world write year young
"""
WORDS = _TEXT.split()
"""So common that each, with its space, is one token in the usual vocabularies."""


def as_words(token_ids: Iterable[int]) -> str:
    """Ids that share a prefix give texts that share one."""
    return "".join(f" {WORDS[token % len(WORDS)]}" for token in token_ids)
