// pi: each request goes through the engine.

export default function (pi) {
  if (process.env[BACKFOLD.underRun]) return
  let ctx // of the latest event

  const counts = (usage) => [usage?.input, usage?.cacheRead, usage?.cacheWrite, usage?.output]
  const about = () => ({ session: ctx.sessionManager.getSessionId(), api: ctx.model.api })

  const link = connect({
    ...withChild,
    tell: (text) => (ctx?.hasUI ? ctx.ui.notify(text, "warning") : console.error(text)),
    status: (text) => ctx?.hasUI && ctx.ui.setStatus("backfold", text),
    async complete(ask, signal) {
      const messages = [{ role: "user", content: ask.text, timestamp: Date.now() }]
      const options = ask.payload ? { onPayload: () => ask.payload } : {}
      const { content, stopReason, errorMessage, usage } = await ctx.modelRegistry.complete(
        ctx.model,
        { systemPrompt: ask.system, messages },
        { maxTokens: Math.min(ask.limit, ctx.model.maxTokens), signal, ...options },
      )
      if (errorMessage) return { error: errorMessage }
      const text = content.map((block) => block.text ?? "").join("")
      return { text, stop: stopReason, calls: stopReason === "toolUse", usage: counts(usage) }
    },
  })

  const on = (name, hook) =>
    pi.on(name, link.guarded((event, context) => ((ctx = context), hook(event))))

  link.guarded(() => {
    on("session_start", link.warm)
    on("session_shutdown", link.close)

    on("before_provider_request", async ({ payload }) => {
      const changed = link.call("request", {
        ...about(),
        payload,
        window: ctx.model.contextWindow,
        compaction: pi.getSettings?.().compaction,
        saved: Boolean(ctx.sessionManager.getSessionFile()),
      })
      const { list, fields } = (await unlessAborted(changed, ctx.signal)) ?? {}
      return fields && { ...payload, ...fields, [list]: unspliced(payload[list], fields[list]) }
    })

    on("message_end", ({ message }) => {
      if (message.role !== "assistant") return
      link.call("answered", { ...about(), usage: counts(message.usage), error: message.errorMessage })
    })

    on("session_before_compact", async ({ reason, customInstructions }) => {
      if (await link.call("compact", { ...about(), reason, focus: customInstructions })) return { cancel: true }
    })

    const { name, description, schema } = BACKFOLD.recall
    pi.registerTool({
      name,
      label: name,
      description,
      parameters: schema,
      async execute(_id, { query }) {
        const text = (await link.call("recall", { ...about(), query })) ?? BACKFOLD.says.no_recall
        return { content: [{ type: "text", text }], details: {} }
      },
    })
  })()
}

// Esc ends the wait for a summary at once. The summary goes on, for the next request.
function unlessAborted(promise, signal) {
  return new Promise((resolve) => {
    const stop = () => resolve()
    signal?.addEventListener("abort", stop, { once: true })
    promise.then(resolve).finally(() => signal?.removeEventListener("abort", stop))
  })
}
