// Claude Code: the engine follows the log, and answers in place of each compaction.

const standIns = new Map() // by the mark in its placeholders. See `withRestored`.
const offered = new Set() // the agents whose latest compaction was given a fold
let link
let refused = false // the client has not taken a fold, so it is offered no more

function hostOf($) {
  return {
    start(onText, onEnd) {
      // A child's input cannot be kept open here, so each line is a file in a folder that the engine names.
      let open
      let writing = new Promise((resolve) => (open = resolve))
      let written = 0
      const child = $.process.spawn({ argv: BACKFOLD.command })
      ;(async () => {
        let said = ""
        for await (const { stream, text } of child) {
          if (stream === "stdout") onText(text)
          else said = (said + text).slice(-2000)
        }
        return lastLine(said) || "exit"
      })().then(onEnd, (error) => onEnd(String(error)))
      return {
        open,
        kill: () => child.return().catch(() => {}),
        write(line) {
          const name = written++
          writing.then((inbox) => $.fs.write(`${inbox}/${name}`, line)).catch((error) => onEnd(String(error)))
        },
      }
    },
    after(ms, then) {
      const timer = $.clock.after(ms, then)
      return () => timer.cancel()
    },
    tell: (text) => $.ui.log(text),
    status: (text) => $.ui.status(text),
    async complete(ask, signal) {
      const { model, system, from, text: prompt, limit: maxTokens } = ask
      const reply = await $.model.complete(from ? { from, prompt } : { model, system, prompt, maxTokens }, { signal })
      if (!reply.isAnswered) return { error: [reply.reason, reply.status, reply.error].filter(Boolean).join(" ") }
      const used = reply.usage
      return {
        text: reply.text,
        stop: !from && used.output_tokens >= maxTokens ? "length" : "stop",
        calls: reply.content?.some((block) => block.type === "tool_use"),
        usage: [used.input_tokens, used.cache_read_input_tokens, used.cache_creation_input_tokens, used.output_tokens],
      }
    },
  }
}

async function ask($, call, agent, data) {
  return link?.guarded(async () => {
    const { context } = await $.session.usage({ breakdown: "summary" })
    const { transcriptPath: log } = await $.session.info()
    const limits = { window: context.window, threshold: context.breakdown?.autoCompactThreshold }
    return link.call(call, { log, agent, model: await $.session.model(), ...limits, ...data })
  })()
}

function outline({ handle, role, text, toolUses, toolResults = [] }) {
  const isThinking = role === "assistant" && !text && !toolUses.length
  return { handle, role, text, isThinking, results: toolResults.map((result) => result.tool_use_id) }
}

function rowsOf(messages, view) {
  return unspliced(messages, view).map((one) => {
    if (!one.results) return one
    const { handle, toolResults, ...row } = messages[one.row]
    const edited = ({ result, ...rest }) => ({ ...rest, text: one.results[rest.tool_use_id] ?? rest.text })
    return { ...row, toolResults: toolResults.map(edited) }
  })
}

// Only the client's own compaction restores the plan, plan mode and skills, and runs the user's hooks. It adds
// them to the round that it keeps. So it is given that round behind placeholders, whose summary we drop.
async function withRestored(e, next, earlier, newest) {
  const mark = crypto.randomUUID()
  const placeholders = ["user", "assistant", "user"].map((role) => ({ role, text: mark, toolUses: [] }))
  const instructions = "There is nothing to summarize. Skip the analysis, and write a summary of one word."
  // Should our answer not reach the client, that summary would stand. So it is the memory text if it can be.
  standIns.set(mark, earlier.map((row) => row.text).join("\n"))
  try {
    const result = await next({ ...e, instructions, messages: [...placeholders, ...newest] })
    if (result.skip !== undefined) return result
    const kept = result.messages.slice(1).filter((row) => row.text !== mark)
    return { messages: [...earlier, ...(kept.length >= newest.length ? kept : newest)] }
  } catch {
    return { messages: [...earlier, ...newest] } // the memory text has the plan and the skills too
  } finally {
    standIns.delete(mark)
  }
}

function summaryResponse(body, summary) {
  const usage = { input_tokens: 0, output_tokens: 0 }
  const block = { type: "text", text: `<summary>${summary}</summary>` }
  const message = { id: "msg_backfold", type: "message", role: "assistant", model: JSON.parse(body).model, usage }
  const events = [
    { type: "message_start", message: { ...message, content: [], stop_reason: null } },
    { type: "content_block_start", index: 0, content_block: { ...block, text: "" } },
    { type: "content_block_delta", index: 0, delta: { type: "text_delta", text: block.text } },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: "end_turn" }, usage },
    { type: "message_stop" },
  ]
  const text = events.map((event) => `event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`).join("")
  return { value: { status: 200, ok: true, headers: { "content-type": "text/event-stream" }, text } }
}

export const register = (on) => {
  on("session.start", async ($, e, next) => {
    const started = await next(e)
    if (await $.env.get("BACKFOLD_RUN")) return started // the client wants the name spelled out here
    link ??= connect(hostOf($))
    await link.guarded(async () => {
      const { name, description, schema: inputSchema } = BACKFOLD.recall
      await $.tool.register({ name, description, inputSchema, isDeferred: false })
      await $.command.register({ name: "backfold", description: BACKFOLD.says.shows_memory })
      await link.warm()
    })()
    return started
  })

  on("session.end", ($, e, next) => ($.ui.status(undefined), next(e)))

  on("turn.step", async function* ($, e, next) {
    const response = yield* next(e)
    if (!refused) void ask($, "step", e.agentId)
    return response
  })

  on("session.compact", async ($, e, next) => {
    offered.delete(e.agentId)
    if (!link || refused) return next(e)
    if (e.trigger === "precompute") return link.works() ? { skip: "backfold" } : next(e)
    const rows = e.messages.map(outline)
    const fold = await ask($, "compact", e.agentId, { trigger: e.trigger, focus: e.instructions, rows })
    if (!fold) return next(e)
    offered.add(e.agentId)
    return withRestored(e, next, rowsOf(e.messages, fold.earlier), rowsOf(e.messages, fold.newest))
  }).catch(($, e, next) => {
    const wasItsOwn = next.called && !offered.has(e.agentId)
    if (!link || wasItsOwn) return next(e)
    link.fail(next.error.message)
    refused = true
    // `next` would repeat the placeholders' summary. With the conversation unchanged, the client asks again.
    return next.called ? { messages: e.messages } : next(e)
  })

  // No other request is heard. Where the client leaves this header out, its model writes the one word.
  const compaction = { url: /\/v1\/messages(\?|$)/, init: { headers: { "x-claude-code-compaction": /./ } } }
  on("http.fetch", compaction, ($, e, next) => {
    const [, summary] = [...standIns].find(([mark]) => e.init.body.includes(mark)) ?? []
    return summary ? summaryResponse(e.init.body, summary) : next(e)
  })

  on("tool.call", { tool: "mcp__backfold__recall" }, async ($, e, next) => {
    if (!link) return next(e)
    return { result: (await ask($, "recall", e.agentId, { query: e.query })) ?? BACKFOLD.says.no_recall }
  })

  on("command.run", { command: "backfold" }, async ($) => {
    // A command's own text would be sent to the model, while a logged line is only shown.
    for (const line of ((await ask($, "memory")) ?? BACKFOLD.says.no_recall).split("\n")) $.ui.log(line)
    return {}
  })
}
