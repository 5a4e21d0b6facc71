// The shim's end of its link to the engine. `link.py` lists the messages.

const PATIENCE = 15_000 // ms for which an engine may be silent during a call
const PAUSE = 60_000 // ms without the engine after a failure; it doubles with each further one

// `host` is the client: {start(onText, onEnd) -> {write, kill}, after(ms, then) -> cancel,
// complete(ask, signal), tell(text), status(text)}. A call never rejects: it gives undefined instead.
function connect(host) {
  let engine
  let numbers = 0
  let failures = 0
  let pausedUntil = 0
  let told = false

  function start() {
    const calls = new Map()
    const asks = new Map()
    let unread = ""
    let cancelTimer

    function end(cause, slow = false) {
      if (engine === self) engine = undefined
      cancelTimer?.()
      for (const ask of asks.values()) ask.abort()
      for (const settle of calls.values()) settle({ error: cause, slow })
      asks.clear()
      calls.clear()
      child.kill()
    }

    function watch() {
      cancelTimer?.()
      if (calls.size) cancelTimer = host.after(PATIENCE, () => end(BACKFOLD.says.slow, true))
    }

    async function answer(ask) {
      const stop = new AbortController()
      asks.set(ask.ask, stop)
      const cancel = host.after(ask.seconds * 1000, () => stop.abort())
      const outcome = await host.complete(ask, stop.signal).catch((error) => ({ error: String(error) }))
      cancel()
      if (asks.delete(ask.ask)) child.write(JSON.stringify({ answer: ask.ask, ...outcome }) + "\n")
    }

    function hear(message) {
      if (message.ask) answer(message)
      else if (message.tell) host.tell(message.tell)
      else if ("status" in message) host.status(message.status || undefined)
      else if (message.inbox) child.open(message.inbox)
      else if (message.id) calls.get(message.id)?.(message)
      if (message.busy || message.id) watch()
    }

    function onText(text) {
      const lines = (unread + text).split("\n")
      unread = lines.pop()
      try {
        for (const line of lines) hear(JSON.parse(line))
      } catch (error) {
        end(String(error))
      }
    }

    function send(call, data) {
      return new Promise((resolve) => {
        const id = ++numbers
        const fields = JSON.stringify({ id, call, ...data })
        calls.set(id, (reply) => (calls.delete(id), resolve(reply)))
        child.write(`{"size":${fields.length},${fields.slice(1)}\n`)
        if (calls.size === 1) watch()
      })
    }

    const child = host.start(onText, end)
    const self = { send, end }
    return self
  }

  function fail(cause) {
    if (Date.now() >= pausedUntil) pausedUntil = Date.now() + PAUSE * 2 ** failures++
    if (!told) host.tell(BACKFOLD.says.alone.replace("{cause}", () => cause))
    told = true
  }

  async function call(name, data) {
    // A new engine finds the folds in the store, so one that was killed or upgraded costs only this retry.
    for (let tries = 1; Date.now() >= pausedUntil; tries++) {
      const asked = (engine ??= start())
      const reply = await asked.send(name, data)
      if (reply.error === undefined) return ((failures = 0), reply.result ?? undefined)
      if (reply.error === null) return undefined // the link was closed
      asked.end(reply.error)
      if (reply.slow || tries > 1) fail(reply.error)
    }
  }

  // Wraps a hook, so that a client whose API has changed goes on alone.
  function guarded(hook) {
    return async (...given) => {
      try {
        return await hook(...given)
      } catch (error) {
        fail(String(error))
      }
    }
  }

  return {
    call: guarded(call),
    guarded,
    fail,
    warm: guarded(() => void (engine ??= start())),
    works: () => !failures,
    close: () => engine?.end(null),
  }
}

// The engine gives an index for each message that it has not changed.
function unspliced(originals, view) {
  return view.map((message) => (typeof message === "number" ? originals[message] : message))
}

function lastLine(text) {
  return text.trim().split("\n").pop().replace(/\p{C}/gu, " ").slice(0, 300)
}
