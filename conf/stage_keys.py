"""The keys of the stages that look at a model: evaluate and generate."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from conf.values import Count, Location, NonNegative, Section, Share, as_list, spelt

_Texts = Annotated[list[Annotated[str, BeforeValidator(spelt)]], BeforeValidator(as_list)]
_Some = Field(min_length=1, max_length=100)


class Needle(Section):
    lengths: Annotated[list[Annotated[int, Field(ge=64, le=2**22)]], _Some]
    depths: Annotated[list[Share], _Some]
    needles: Annotated[list[Annotated[int, Field(ge=1, le=8)]], _Some]
    languages: Annotated[list[Literal["en", "zh"]], _Some, BeforeValidator(as_list)]
    trials: Annotated[int, Field(ge=1, le=1000)]


class Evaluate(Section):
    tasks: _Texts
    shots: Annotated[int, Field(ge=0)] | None
    limit: Count | None
    chat_template: bool
    data_dir: Location | None
    run_code: bool
    base: bool
    batch_size: Count
    needle: Needle

    @property
    def harness_tasks(self) -> list[str]:
        return [name for name in self.tasks if name.lower() != "needle"]

    @property
    def has_needle(self) -> bool:
        return self.harness_tasks != self.tasks


class Generate(Section):
    prompts: _Texts
    images: Annotated[list[Location], BeforeValidator(as_list)]
    path: Location | None
    max_new_tokens: Annotated[int, Field(ge=1, le=2**20)]
    temperature: NonNegative
    top_p: Annotated[float, Field(gt=0, le=1)]
    samples: Annotated[int, Field(ge=1, le=2**12)]
    chat_template: bool
    batch_size: Count
