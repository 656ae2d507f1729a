"""Prints the seconds that docling's own pipeline takes for some PDFs, once its model is loaded.

It runs in docling's environment: `python docling_pipeline.py MAX_TOKENS FILE...`.
"""

import os
import sys
import time

from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import TransformersVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline


def main(max_tokens: str, *files: str) -> None:
    # Its default is the checkpoint's bfloat16, which most processors only emulate.
    engine = TransformersVlmEngineOptions(torch_dtype="float32")
    model = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
    model.model_spec.max_new_tokens = int(max_tokens)
    cores = AcceleratorOptions(num_threads=os.cpu_count())
    options = VlmPipelineOptions(vlm_options=model, accelerator_options=cores)
    pdf_format = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)
    converter = DocumentConverter(format_options={InputFormat.PDF: pdf_format})
    converter.initialize_pipeline(InputFormat.PDF)
    started = time.perf_counter()
    for file in files:
        characters = len(converter.convert(file).document.export_to_markdown())
        print(f"{file}: {characters} characters", file=sys.stderr, flush=True)
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
