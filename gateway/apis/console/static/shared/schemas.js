// Reads a JSON Schema as people paste it, and finds the slips that a server passes over in silence.

const HOLDERS = `items prefixItems additionalItems unevaluatedItems contains additionalProperties propertyNames
  unevaluatedProperties allOf anyOf oneOf not if then else contentSchema extends`.split(/\s+/);
const MAPS = "properties patternProperties dependentSchemas dependencies $defs definitions".split(" ");
const OTHERS = `type enum const required format pattern minLength maxLength minimum maximum exclusiveMinimum
  exclusiveMaximum multipleOf divisibleBy minItems maxItems uniqueItems minContains maxContains minProperties
  maxProperties dependentRequired title description default examples deprecated readOnly writeOnly contentEncoding
  contentMediaType discriminator id $id $schema $ref $anchor $comment $dynamicRef $dynamicAnchor $recursiveRef
  $recursiveAnchor $vocabulary`.split(/\s+/);
const KEYWORDS = [...HOLDERS, ...MAPS, ...OTHERS];
const MOST_SLIPS = 8;

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

// `what` starts a sentence. Trimming takes a byte order mark too.
export function parseJSON(text, what) {
  try {
    return JSON.parse(text.trim());
  } catch (error) {
    throw new Error(`${what} is not valid JSON: ${error.message}`);
  }
}

// Gives OpenAI's {name, schema}, from a bare schema or from any of the wrappers around one.
export function readSchema(text) {
  const given = parseJSON(text, "The schema");
  if (!isObject(given)) throw new Error("The schema must be a JSON object.");
  const format = given.response_format ?? given;
  const { name = "reply", schema, description, strict } = format.json_schema ?? format;
  if (isObject(schema)) return { name, schema, description, strict };
  return { name: "reply", schema: format.type === "json_object" ? { type: "object" } : given };
}

export function slipsIn(schema) {
  const slips = new Set();
  for (const pending = [schema]; pending.length && slips.size < MOST_SLIPS; ) {
    const node = pending.pop();
    for (const [keyword, value] of isObject(node) ? Object.entries(node) : []) {
      if (HOLDERS.includes(keyword)) [value].flat().forEach((each) => pending.push(each));
      else if (MAPS.includes(keyword)) Object.values(value ?? {}).forEach((each) => pending.push(each));
      else if (keyword === "pattern" && !compiles(value)) slips.add(`The pattern ${value} is not a valid regular expression.`);
      else if (!OTHERS.includes(keyword) && !keyword.startsWith("x-")) slips.add(unknown(keyword));
    }
  }
  return [...slips].slice(0, MOST_SLIPS);
}

// The server also takes flags and named groups as Python writes them.
function compiles(pattern) {
  try {
    return Boolean(new RegExp(String(pattern).replace(/\(\?[a-z]+\)/g, "").replaceAll("(?P<", "(?<")));
  } catch {
    return false;
  }
}

function unknown(word) {
  const typed = word.slice(0, 40).toLowerCase();
  const [[edits, nearest]] = KEYWORDS.map((each) => [distance(typed, each.toLowerCase()), each]).sort(([a], [b]) => a - b);
  const guess = edits <= 2 && edits < typed.length - 1 ? ` Did you mean “${nearest}”?` : "";
  return `“${word}” is not a keyword of JSON Schema, so it has no effect.${guess}`;
}

// Levenshtein's.
function distance(one, other) {
  let above = [...Array(other.length + 1).keys()];
  for (const [at, letter] of [...one].entries()) {
    const line = [at + 1];
    for (let i = 0; i < other.length; i++) line.push(Math.min(line[i] + 1, above[i + 1] + 1, above[i] + (letter !== other[i])));
    above = line;
  }
  return above.at(-1);
}
