"""The APIs that are served. The first also answers for paths that none of them has."""

from gateway.apis import admin, console, extensions, openai, tgi

APIS = (openai.api, extensions.api, tgi.api, admin.api, console.api)
