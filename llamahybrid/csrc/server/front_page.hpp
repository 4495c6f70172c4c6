#pragma once

namespace lh {

// For a build without llama.cpp's web page.
constexpr const char * FRONT_PAGE = R"(llamahybrid is running. Give a client this address, and:

  OpenAI's API       add /v1; it has /v1/chat/completions, /v1/responses and /v1/models
  Anthropic's API    add nothing; it has /v1/messages

Any model name will do, and any key unless the server was given --api-key.
The manual's page on serving has the settings for coding agents.

This build has no chat page. The release wheels have one, and so has a build that finds Node.js 22.17 or later.
)";

} // namespace lh
