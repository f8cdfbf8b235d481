"""The chat check from start to end: it probes the live servers, and judges the candidate's answers."""

from collections.abc import Mapping, Sequence

from gates.chat import defaults, length, sampler, streams, text, tools
from gates.chat.probes import Plan, send_probes
from gates.chat.records import Report, Transcript
from gates.chat.refusals import judge_refusals
from gates.chat.tail import judge_tail
from gates.checkpoint import Model
from gates.common.progress import progress
from gates.engines.protocols import Runner
from gates.engines.server.client import Body
from gates.engines.server.live import LiveServer, concurrently
from gates.engines.server.remote import Remote
from gates.prompts import Prompt, is_templated
from gates.settings.gate import ChatSettings
from gates.settings.generation import GenerationSettings


def plan_for(
    model: Model, prompts: Sequence[Prompt], settings: ChatSettings, generation: GenerationSettings
) -> Plan:
    tokenizer, serving = model.tokenizer(), model.serving()
    own: Mapping[int, Body] = {
        number: chat | request.parameters
        for number, request in enumerate(prompt.request for prompt in prompts)
        if is_templated(request, tokenizer) and (chat := request.chat_request())
    }
    end = tokenizer.eos_token_id if tokenizer else None
    return Plan(
        settings=settings,
        own=own,
        short_prompts=sorted((prompt.tokens for prompt in prompts), key=len)[:8],
        max_new_tokens=generation.max_new_tokens,
        concurrency=generation.batch_size,
        context=model.context,
        end_token=end if isinstance(end, int) else min(model.end_tokens, default=None),
        template=str(tokenizer.chat_template or "") if tokenizer else "",
        model_defaults=serving.defaults if serving else {},
    )


def probe_servers(plan: Plan, candidate: Runner, baseline: Runner | None) -> None:
    """Both at once. A server that is being recorded gets every probe, so it can stand for either side."""
    referenced = isinstance(baseline, LiveServer) or (isinstance(baseline, Remote) and baseline.findings.chat)
    sides = {"candidate": candidate, "baseline": baseline}
    live = [
        (name, server)
        for name, server in sides.items()
        if isinstance(server, LiveServer) and (isinstance(candidate, Remote) or server.settings.record)
    ]

    def probe(index: int) -> None:
        name, server = live[index]
        recorded = server.settings.record is not None
        judged = recorded or name == "candidate"
        send_probes(server, plan, name, judged, by_itself=recorded or (judged and not referenced))

    with progress("Checking chat"):  # it keeps the display open for both threads' bars
        list(concurrently(probe, len(live), len(live)))


def judge_chat(
    plan: Plan, model: Model, candidate: Remote, baseline: Runner | None, max_kl: float | None = None
) -> Report:
    """Once `probe_servers` has run. `baseline` may be a server, a recording, weights, or None."""
    report = Report()
    server = _transcript(candidate, plan)
    reference = _transcript(baseline, plan) if isinstance(baseline, Remote) else None
    tokenizer = model.tokenizer()
    speller = text.Speller(tokenizer, model.end_tokens, plan.template) if tokenizer else None
    judge_transcripts(plan, server, reference, speller, report)
    if baseline is None or not server.answered():
        return report
    # A recording cannot score, so the other side scores the recording's samples.
    if not isinstance(baseline, Remote) or baseline.live:
        judge_tail(server.answered(sampler.PLAIN), baseline, plan.concurrency, max_kl, report)
    else:
        sampled = reference.answered(sampler.PLAIN) if reference and candidate.live else []
        judge_tail(sampled, candidate, plan.concurrency, max_kl, report)
    return report


def judge_transcripts(
    plan: Plan, server: Transcript, baseline: Transcript | None, speller: text.Speller | None, report: Report
) -> None:
    """All the tests that need no runner."""
    if server.findings.chat is None:
        what = "was recorded without the chat check, so its chat endpoint is not checked. Record it again"
        report.differs("unrecorded_chat", what, None)
    elif baseline and baseline.findings.chat is None:
        what = "is not compared in chat with the baseline, which was recorded without that check"
        report.differs("unrecorded_chat", what, None)
    defaults.judge_penalties(server, baseline, plan.model_defaults, report)
    if server.findings.chat is None:
        return
    judge_refusals(server, baseline if baseline and baseline.exchanges else None, report)
    # A baseline that takes no chat at all is no reference for the answers.
    baseline = baseline if baseline and baseline.answered() else None
    if not server.answered():
        report.not_exercised.append("the chat endpoint")
        return
    if speller is None or not any(each.reply.rows for each in server.answered(*sampler.probes(0))):
        what = "gives no token ids or logprobs in a chat, so its text and its sampler are not checked"
        report.differs("unchecked_chat_ids", what, server.answered()[0])
    if speller:
        text.judge_text(server, baseline, plan.own, speller, report)
        streams.judge_streams(server, speller, report)
    sampler.judge_sampler(server, report)
    sampler.judge_seeds(server, baseline, any("seed" in each for each in plan.own.values()), report)
    defaults.judge_sampling(server, baseline, plan.model_defaults, report)
    length.judge_length(server, baseline, plan.own, plan.model_defaults, report)
    tools.judge_tools(server, baseline, plan.template, report)
    tools.judge_formats(server, baseline, report)


def _transcript(server: Remote, plan: Plan) -> Transcript:
    return Transcript(server.server["kind"], server.server["context"] or plan.context, server.findings)
