from pipeline.model.architectures import Llama


class Mistral(Llama):
    model_type = "mistral"

    def to_config(self, settings, inherited):
        return super().to_config(settings, inherited) | {"sliding_window": None}
