// opencode: the messages of each request go through the engine.

export const Backfold = async ({ client }) => {
  if (process.env[BACKFOLD.underRun]) return {}
  const own = new Set() // the sessions in which summaries are written
  const models = new Map() // by session
  let providers

  const toast = (message, variant) => client.tui.showToast({ body: { title: "backfold", message, variant } })

  const link = connect({
    ...withChild,
    tell(text) {
      // `opencode run` shows no toast, and the full-screen client has a worker with no terminal.
      if (process.argv.includes("run")) console.error(text)
      else toast(text, "warning").catch(() => {})
    },
    status: (text) => text && toast(text, "info").catch(() => {}),
    async complete(ask, signal) {
      const body = { parentID: ask.session, title: "backfold" }
      const path = { id: (await client.session.create({ body, throwOnError: true })).data.id }
      own.add(path.id)
      signal.addEventListener("abort", () => client.session.abort({ path }).catch(() => {}))
      try {
        const parts = [{ type: "text", text: ask.text }]
        const prompt = { model: models.get(ask.session), system: ask.system, tools: { "*": false }, parts }
        const { data } = await client.session.prompt({ path, body: prompt, throwOnError: true })
        const { error, finish, tokens } = data.info
        if (error) return { error: error.data?.message ?? error.name }
        const text = data.parts.map((part) => (part.type === "text" ? part.text : "")).join("")
        return { text, stop: finish, usage: [tokens.input, tokens.cache.read, tokens.cache.write, tokens.output] }
      } finally {
        client.session.delete({ path }).catch(() => {})
      }
    },
  })

  const { name, description, schema } = BACKFOLD.recall
  return {
    dispose: async () => link.close(),
    "chat.message": () => link.warm(),

    "experimental.chat.messages.transform": link.guarded(async (_input, { messages }) => {
      const asked = messages.findLast(({ info }) => info.role === "user")?.info
      if (!asked || own.has(asked.sessionID)) return
      const { sessionID: session, model: { providerID, modelID } } = asked
      models.set(session, { providerID, modelID })
      providers ??= (await client.config.providers({ throwOnError: true })).data.providers
      const limit = providers.find(({ id }) => id === providerID)?.models[modelID]?.limit
      const view = await link.call("request", { session, model: modelID, limit, messages })
      if (view) messages.splice(0, messages.length, ...unspliced(messages, view)) // a new array would be ignored
    }),

    tool: {
      [name]: {
        description,
        args: schema.properties,
        execute: async ({ query }, { sessionID: session }) =>
          (await link.call("recall", { session, query })) ?? BACKFOLD.says.no_recall,
      },
    },
  }
}
