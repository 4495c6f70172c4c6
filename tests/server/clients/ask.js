// Reads a list of jobs, and prints for each what the client made of the reply: its reasoning, text and calls, or an error.

import { json } from "node:stream/consumers";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import Anthropic from "@anthropic-ai/sdk";
import { generateText, jsonSchema, streamText } from "ai";
import OpenAI from "openai";

globalThis.AI_SDK_LOG_WARNINGS = false;
const ofType = (list, type) => list.filter((each) => each.type === type);
const openai = (url) => new OpenAI({ baseURL: `${url}/v1`, apiKey: "none", maxRetries: 0 });

const official = {
  async chat({ url, body, stream }) {
    const { completions } = openai(url).chat;
    let reasoning = ""; // the client does not join a key that OpenAI lacks
    const collect = (chunk) => (reasoning += chunk.choices[0]?.delta.reasoning_content ?? "");
    const reply = await (stream ? completions.stream(body).on("chunk", collect).finalChatCompletion() : completions.create(body));
    const { message } = reply.choices[0];
    const calls = (message.tool_calls ?? []).map((call) => [call.function.name, JSON.parse(call.function.arguments)]);
    return [stream ? reasoning : message.reasoning_content, message.content, calls];
  },

  async responses({ url, body, stream }) {
    const { responses } = openai(url);
    const { output } = await (stream ? responses.stream(body).finalResponse() : responses.create(body));
    const text = (type) => ofType(output, type).map((item) => item.content[0].text).join("");
    return [text("reasoning"), text("message"), ofType(output, "function_call").map((call) => [call.name, JSON.parse(call.arguments)])];
  },

  async anthropic({ url, body, stream }) {
    const { messages } = new Anthropic({ baseURL: url, apiKey: "none", maxRetries: 0 });
    const { content } = await (stream ? messages.stream(body).finalMessage() : messages.create(body));
    const text = (type) => ofType(content, type).map((block) => block[type]).join("");
    return [text("thinking"), text("text"), ofType(content, "tool_use").map((call) => [call.name, call.input])];
  },
};

// Vercel's client writes its own request, and checks each event against its own schemas.
async function vercel({ url, protocol, body, extra, stream }) {
  const withScript = (address, init) => fetch(address, { ...init, body: JSON.stringify({ ...JSON.parse(init.body), ...extra }) });
  const settings = { baseURL: `${url}/v1`, apiKey: "none", name: "local", fetch: withScript };
  const provider = { chat: createOpenAICompatible, responses: createOpenAI, anthropic: createAnthropic }[protocol](settings);
  const tools = (body.tools ?? [])
    .map((tool) => tool.function ?? tool)
    .map((tool) => [tool.name, { inputSchema: jsonSchema(tool.parameters ?? tool.input_schema) }]);
  const options = {
    model: provider("m"),
    prompt: "Hi",
    tools: Object.fromEntries(tools),
    maxOutputTokens: body.max_tokens ?? body.max_output_tokens,
    maxRetries: 0,
  };
  const result = stream ? streamText(options) : await generateText(options);
  for await (const part of stream ? result.fullStream : []) {
    if (part.type === "error") throw part.error;
  }
  return [await result.reasoningText, await result.text, (await result.toolCalls).map((call) => [call.toolName, call.input])];
}

const results = [];
for (const job of await json(process.stdin)) {
  try {
    const [reasoning, text, calls] = await (job.maker === "vercel" ? vercel : official[job.protocol])(job);
    results.push([(reasoning ?? "").trim(), (text ?? "").trim(), calls]);
  } catch (error) {
    results.push(String(error?.stack ?? JSON.stringify(error)));
  }
}
console.log(JSON.stringify(results));
