// The engine as a child process, for clients that run on Node or Bun.

import { spawn } from "node:child_process"

const withChild = {
  start(onText, onEnd) {
    const [program, ...words] = BACKFOLD.command
    const child = spawn(program, words, { windowsHide: true })
    let said = ""
    child.on("error", (error) => onEnd(error.message))
    child.on("close", (code, signal) => onEnd(lastLine(said) || `exit status ${signal ?? code}`))
    child.stdin?.on("error", () => {}) // "close" tells why
    child.stdout?.setEncoding("utf8").on("data", onText)
    child.stderr?.setEncoding("utf8").on("data", (text) => (said = (said + text).slice(-2000)))
    // The engine must not keep the client from exiting. It ends when its input does.
    for (const handle of [child, child.stdin, child.stdout, child.stderr]) handle?.unref?.()
    return { write: (line) => child.stdin?.write(line), kill: () => child.kill() }
  },

  after(ms, then) {
    const timer = setTimeout(then, ms)
    return () => clearTimeout(timer)
  },
}
