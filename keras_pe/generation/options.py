from dataclasses import dataclass

from keras_pe import arguments

#: The cache is allocated for `max_new_tokens` at the start, so absurd values are refused.
MAX_NEW_TOKENS = 65_536
_FLOAT_OPTIONS = ("temperature", "top_p", "repetition_penalty", "length_penalty")


@dataclass(frozen=True)
class SearchOptions:
    """Keyword arguments of `generate`. Each distinct set is compiled once.

    Search is greedy unless `num_beams` is above 1 or a sampling option is given. The pad id is
    never generated. Besides these, `generate` takes `max_new_tokens` and `seed`: an integer, or
    one per row, with which each row draws what it would draw alone.

    Attributes:
        num_beams: Number of hypotheses that beam search keeps.
        end_token_id: The id that ends a row. None never stops early. Default: the model's.
        temperature: Samples, with the logits divided by this.
        top_k: Samples among this many most likely tokens.
        top_p: Samples among the fewest most likely tokens whose probability reaches this.
        min_new_tokens: The end token is barred until a row has this many new tokens.
        repetition_penalty: Above 1, lowers the logits of tokens already in the prompt or output:
            positive ones are divided by it and negative ones multiplied.
        no_repeat_ngram_size: No run of this many tokens occurs twice in prompt plus output.
        length_penalty: A score is the sum of log-probabilities divided by the number of new
            tokens, the end token included, to this power.
        early_stopping: True ends a beam search once `num_beams` hypotheses are finished and
            no live one scores better so far. False goes on until no live hypothesis can win.
        num_return_sequences: Returns this many best hypotheses, or samples, for each row.
        return_scores: Returns the scores too.
    """

    num_beams: int = 1
    end_token_id: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0
    early_stopping: bool = False
    num_return_sequences: int | None = None
    return_scores: bool = False

    def __post_init__(self) -> None:
        arguments.integer("num_beams", self.num_beams, 1, 1024)
        arguments.optional_integer("end_token_id", self.end_token_id, 0)
        if self.temperature is not None:
            arguments.positive("temperature", self.temperature)
        arguments.optional_integer("top_k", self.top_k)
        if self.top_p is not None:
            arguments.number("top_p", self.top_p, "above 0 and at most 1", lambda p: 0 < p <= 1)
        arguments.integer("min_new_tokens", self.min_new_tokens, 0, MAX_NEW_TOKENS)
        arguments.positive("repetition_penalty", self.repetition_penalty)
        arguments.integer("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, 64)
        arguments.number("length_penalty", self.length_penalty)
        arguments.flag("early_stopping", self.early_stopping)
        arguments.flag("return_scores", self.return_scores)
        most = 1024 if self.samples else self.num_beams
        arguments.optional_integer("num_return_sequences", self.num_return_sequences, 1, most)
        for name, value in vars(self).items():
            if isinstance(value, float) and name not in _FLOAT_OPTIONS:
                arguments.refuse(name, value, "an integer")
        if self.samples and self.num_beams > 1:
            allowed = "1 when `temperature`, `top_k` or `top_p` asks for sampling"
            arguments.refuse("num_beams", self.num_beams, allowed)

    @property
    def samples(self) -> bool:
        return (self.temperature, self.top_k, self.top_p) != (None, None, None)
