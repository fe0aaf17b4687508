"""The web page: choose a model and a mode, upload, watch the progress, see the result."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from cosmos_ray.config.sizes import RATIOS, TIERS
from cosmos_ray.errors import UserError
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.desk.client import DeskClient
from cosmos_ray.serving.desk.job import failed
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.settings import AppSettings
from cosmos_ray.serving.ui import form

_CACHE_S = 3600  # of Gradio's own copy of an upload
_USUAL = ("default", "")


def mounted(
    api: FastAPI, settings: AppSettings, models: Sequence[Served], desk: DeskClient
) -> FastAPI:
    shown = {model.name: model for model in models if model.checkpoint and form.modes_of(model)}
    # The usual fonts would be fetched from another site.
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    return gr.mount_gradio_app(
        api,
        Studio(shown, desk).blocks.queue(default_concurrency_limit=None, api_open=False),
        "/ui",
        theme=theme,
        css=".file-preview .download { display: none }",  # Gradio's route for files is closed
        footer_links=[],
        max_file_size=settings.limits.body_bytes,
        show_error=False,
        ssr_mode=False,
        run_history=False,
        enable_monitoring=False,
    )


class Studio:
    def __init__(self, models: dict[str, Served], desk: DeskClient) -> None:
        self._models, self._desk = models, desk
        self.blocks = gr.Blocks(
            title="cosmos_ray", analytics_enabled=False, delete_cache=(_CACHE_S, _CACHE_S)
        )
        with self.blocks:
            gr.Markdown("## cosmos_ray")
            with gr.Row():
                with gr.Column():
                    self._lay_out_the_form()
                with gr.Column():
                    self._lay_out_the_result()
            self._connect()

    def _lay_out_the_form(self) -> None:
        first = next(iter(self._models.values()))
        modes, fields = form.modes_of(first), dict[str, Any]()
        with gr.Row():
            self._model = gr.Dropdown(list(self._models), value=first.name, label="Model", scale=2)
            self._mode = gr.Dropdown(modes, value=modes[0], label="Mode")
        fields["prompt"] = gr.Textbox(label="Prompt", lines=3)
        labels = ("Image or video", "Sound", "Actions (JSON)")
        for key, label in zip(form.FILES, labels, strict=True):
            fields[key] = gr.File(label=label, height=130)
        bodies = sorted({body for each in self._models.values() for body in each.setup.embodiments})
        choices = {"resolution": TIERS, "aspect_ratio": RATIOS, "domain_name": bodies}
        with gr.Row():
            for key, each in choices.items():
                fields[key] = gr.Dropdown([_USUAL, *each], value="", label=key, min_width=120)
        with gr.Row():
            sizes = ("num_frames", "action_chunk_size", "raw_action_dim", "max_new_tokens")
            for key in (*sizes, "num_steps", "guidance", "seed"):
                fields[key] = gr.Textbox(label=key, placeholder="default", min_width=110)
        for key, field in fields.items():
            field.visible = key in form.fields_of(modes[0])
        with gr.Accordion("More fields", open=False):
            self._more = gr.Textbox(label="A sample's other fields, as JSON", lines=2)
        with gr.Row():
            self._start, self._stop = gr.Button("Generate", variant="primary"), gr.Button("Cancel")
        self._fields = fields

    def _lay_out_the_result(self) -> None:
        self._job, self._preview = gr.State(""), gr.HTML(elem_id="preview")
        self._progress, self._media = gr.HTML(elem_id="progress"), gr.HTML(elem_id="media")
        self._text = gr.Textbox(label="Answer", lines=6, visible=False)
        self._actions = gr.Dataframe(label="Actions", visible=False, elem_id="actions")
        with gr.Accordion("Response", open=False):
            self._response = gr.JSON(show_label=False)

    def _connect(self) -> None:
        fields, quiet = list(self._fields.values()), {"show_progress": "hidden"}
        self._model.change(self._offer_modes, self._model, self._mode, **quiet)
        self._mode.change(self._show_fields, self._mode, fields, **quiet)
        for source in (upload := [self._mode, self._fields["vision_path"]]):
            source.change(self._show_upload, upload, self._preview, **quiet)
        shown = [self._job, self._progress, self._media, self._text, self._actions, self._response]
        asked = [self._model, self._mode, self._more, *fields]
        self._start.click(self._generate, asked, shown, **quiet)
        self._stop.click(self._cancel, self._job, **quiet)

    def _offer_modes(self, model: str) -> Any:
        return gr.Dropdown(modes := form.modes_of(self._models[model]), value=modes[0])

    def _show_fields(self, mode: str) -> list[Any]:
        return [gr.update(visible=key in form.fields_of(mode)) for key in self._fields]

    def _show_upload(self, mode: str, upload: str | None) -> str:
        return form.preview_of(upload if "vision_path" in form.fields_of(mode) else None)

    async def _cancel(self, job: str) -> None:
        if job:
            await self._desk.ask("cancel", job)

    async def _generate(self, model: str, mode: str, more: str, *given: Any) -> AsyncIterator[Any]:
        hidden = gr.update(visible=False)
        yield {self._media: "", self._text: hidden, self._actions: hidden, self._response: None}
        try:
            values = dict(zip(self._fields, given, strict=True))
            for key in (key for key in form.FILES if key in form.fields_of(mode) and values[key]):
                data = await asyncio.to_thread(Path(values[key]).read_bytes)
                values[key] = await self._desk.ask("upload", values[key], data)
            job = await self._desk.ask("submit", form.request_of(model, mode, values, more or ""))
            async for status in self._desk.follow(job["id"]):
                yield {self._job: job["id"], self._progress: form.progress_of(status)} | (
                    self._shown(status["result"]) if status["result"] else {}
                )
        except (Refusal, UserError) as error:
            yield {self._progress: form.progress_of(failed(Refusal(422, str(error))))}

    def _shown(self, result: dict[str, Any]) -> dict[Any, Any]:
        content = result["outputs"][0]["content"]
        shown = {self._media: form.media_of(result), self._response: result}
        if "reasoner_text" in content:
            shown[self._text] = gr.update(value=content["reasoner_text"], visible=True)
        if rows := content.get("action"):
            rounded = [[round(number, 3) for number in row] for row in rows]
            table = {"headers": list(map(str, range(len(rows[0])))), "data": rounded}
            shown[self._actions] = gr.update(value=table, visible=True)
        return shown
