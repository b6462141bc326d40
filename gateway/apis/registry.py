"""The APIs that are served. The first also answers for paths that none of them has."""

from gateway.apis import admin, anthropic, console, extensions, ollama, openai, tgi

APIS = (openai.api, anthropic.api, ollama.api, extensions.api, tgi.api, admin.api, console.api)
