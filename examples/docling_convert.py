"""Converts a PDF to Markdown with docling, which sends each page to granite-docling on Triptych.

    triptych up --model ibm-granite/granite-docling-258M
    python examples/docling_convert.py report.pdf [http://127.0.0.1:8000]

It needs docling, which is best installed in an environment of its own.
"""

import os
import sys

from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline


def convert(pdf: str, gateway: str = "http://127.0.0.1:8000") -> str:
    key = os.environ.get("TRIPTYCH_API_KEY")
    engine = ApiVlmEngineOptions(
        url=f"{gateway}/v1/chat/completions",
        headers={"Authorization": f"Bearer {key}"} if key else {},
        params={"max_tokens": 4096},
        concurrency=8,
        timeout=1800,  # a page takes minutes on a CPU
    )
    pipeline = VlmPipelineOptions(
        vlm_options=VlmConvertOptions.from_preset("granite_docling", engine_options=engine),
        enable_remote_services=True,
    )
    pdf_format = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=pipeline)
    converter = DocumentConverter(format_options={InputFormat.PDF: pdf_format})
    return str(converter.convert(pdf).document.export_to_markdown())


if __name__ == "__main__":
    print(convert(*sys.argv[1:]))
