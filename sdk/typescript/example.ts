// Streams an answer with the generated client:
//   npm run --silent example -- 127.0.0.1:50051 cat.jpg "What is this?"
import { readFileSync } from "node:fs";
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { GatewayService, Role } from "./gen/triptych/v1/gateway_pb.js";
import { ImageDetail } from "./gen/triptych/v1/prompt_pb.js";

const [address, imageFile, question] = process.argv.slice(2);
const gateway = createClient(GatewayService, createGrpcTransport({ baseUrl: `http://${address}` }));
const image = { source: { case: "data", value: readFileSync(imageFile) }, detail: ImageDetail.LOW } as const;

const key = process.env.TRIPTYCH_API_KEY;
const headers: Record<string, string> = key ? { authorization: `Bearer ${key}` } : {};

const request = {
  messages: [
    {
      role: Role.USER,
      parts: [{ content: { case: "image", value: image } }, { content: { case: "text", value: question } }],
    },
  ],
  sampling: { maxTokens: 64, temperature: 0 },
} satisfies Parameters<typeof gateway.generate>[0];
for await (const response of gateway.generate(request, { headers })) {
  process.stdout.write(response.text);
}
process.stdout.write("\n");
