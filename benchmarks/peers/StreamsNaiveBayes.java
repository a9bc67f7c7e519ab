import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Properties;
import java.util.StringTokenizer;
import java.util.stream.IntStream;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/**
 * Multinomial Naive Bayes on Kafka Streams, exactly once. The state store maps a token to one int
 * count per class. As with any Streams store, each partition has its own model.
 */
public class StreamsNaiveBayes extends ContextualProcessor<byte[], byte[], byte[], byte[]> {
  record PeerConfig(
      @JsonProperty("bootstrap_servers") String bootstrapServers,
      @JsonProperty("group_id") String groupId,
      @JsonProperty("input_topic") String inputTopic,
      @JsonProperty("output_topic") String outputTopic,
      @JsonProperty("class_names") List<String> classNames,
      @JsonProperty("is_text") boolean isText) {}

  record Prediction(String id, String prediction, double confidence) {}

  static final ObjectMapper JSON = new ObjectMapper();
  static final String STORE_NAME = "counts";
  // These keys cannot collide with a token, because no token contains a line break.
  static final String EXAMPLE_COUNT_KEY = "\nexamples";
  static final String TOKEN_COUNT_KEY = "\ntokens";
  // The vocabulary size in the denominator of Laplace smoothing.
  static final int ASSUMED_VOCABULARY_SIZE = 1 << 14;
  static final double[] LOG_TABLE = IntStream.range(0, 1 << 16).mapToDouble(Math::log).toArray();

  final PeerConfig config;
  KeyValueStore<String, byte[]> store;

  StreamsNaiveBayes(PeerConfig config) {
    this.config = config;
  }

  @Override
  public void init(ProcessorContext<byte[], byte[]> context) {
    super.init(context);
    store = context.getStateStore(STORE_NAME);
  }

  @Override
  public void process(Record<byte[], byte[]> record) {
    try {
      JsonNode message = JSON.readTree(record.value());
      List<String> tokens = extractTokens(message.get("features"));
      if (message.has("label")) {
        learnExample(tokens, config.classNames.indexOf(message.get("label").asText()));
      } else {
        Prediction prediction = predictClass(message.get("id").asText(), tokens);
        context().forward(record.withValue(JSON.writeValueAsBytes(prediction)));
      }
    } catch (IOException exception) {
      throw new UncheckedIOException(exception);
    }
  }

  List<String> extractTokens(JsonNode features) {
    List<String> tokens = new ArrayList<>();
    if (config.isText) {
      var words = new StringTokenizer(features.get("text").asText().toLowerCase(Locale.ROOT));
      while (words.hasMoreTokens()) tokens.add(words.nextToken());
    } else {
      for (var field : features.properties()) {
        tokens.add(field.getKey() + "=" + field.getValue().asText());
      }
    }
    return tokens;
  }

  void learnExample(List<String> tokens, int classIndex) {
    for (String token : tokens) incrementCount(token, classIndex, 1);
    incrementCount(EXAMPLE_COUNT_KEY, classIndex, 1);
    incrementCount(TOKEN_COUNT_KEY, classIndex, tokens.size());
  }

  void incrementCount(String key, int classIndex, int amount) {
    ByteBuffer counts = ByteBuffer.wrap(getCounts(key).array().clone());
    int offset = Integer.BYTES * classIndex;
    store.put(key, counts.putInt(offset, counts.getInt(offset) + amount).array());
  }

  ByteBuffer getCounts(String key) {
    byte[] stored = store.get(key);
    return ByteBuffer.wrap(
        stored == null ? new byte[Integer.BYTES * config.classNames.size()] : stored);
  }

  Prediction predictClass(String id, List<String> tokens) {
    double[] scores = new double[config.classNames.size()];
    addLogCounts(scores, EXAMPLE_COUNT_KEY, 1, 1);
    addLogCounts(scores, TOKEN_COUNT_KEY, ASSUMED_VOCABULARY_SIZE, -tokens.size());
    for (String token : tokens) addLogCounts(scores, token, 1, 1);
    int predictedClass = 0;
    for (int classIndex = 0; classIndex < scores.length; classIndex++) {
      if (scores[classIndex] > scores[predictedClass]) predictedClass = classIndex;
    }
    double normalizer = 0;
    for (double score : scores) normalizer += Math.exp(score - scores[predictedClass]);
    return new Prediction(id, config.classNames.get(predictedClass), 1 / normalizer);
  }

  /** For each class c: scores[c] += multiplier * log(count(key, c) + pseudocount). */
  void addLogCounts(double[] scores, String key, int pseudocount, int multiplier) {
    ByteBuffer counts = getCounts(key);
    for (int classIndex = 0; classIndex < scores.length; classIndex++) {
      int count = counts.getInt(Integer.BYTES * classIndex) + pseudocount;
      double logCount = count < LOG_TABLE.length ? LOG_TABLE[count] : Math.log(count);
      scores[classIndex] += multiplier * logCount;
    }
  }

  /** Takes a PeerConfig as JSON, and the state directory. */
  public static void main(String[] arguments) throws IOException {
    PeerConfig config = JSON.readValue(arguments[0], PeerConfig.class);
    var storeBuilder =
        Stores.keyValueStoreBuilder(
            Stores.inMemoryKeyValueStore(STORE_NAME), Serdes.String(), Serdes.ByteArray());
    Topology topology =
        new Topology()
            .addSource("input", config.inputTopic)
            .addProcessor("model", () -> new StreamsNaiveBayes(config), "input")
            .addStateStore(storeBuilder.withCachingEnabled(), "model")
            .addSink("output", config.outputTopic, "model");
    Properties properties = new Properties();
    properties.put("application.id", config.groupId);
    properties.put("bootstrap.servers", config.bootstrapServers);
    properties.put("state.dir", arguments[1]);
    properties.put("default.key.serde", Serdes.ByteArraySerde.class);
    properties.put("default.value.serde", Serdes.ByteArraySerde.class);
    properties.put("processing.guarantee", "exactly_once_v2");
    properties.put("commit.interval.ms", 500);
    properties.put("num.stream.threads", 2);
    properties.put("statestore.cache.max.bytes", 256 << 20);
    properties.put("consumer.max.poll.records", 5000);
    properties.put("producer.batch.size", 1 << 19);
    new KafkaStreams(topology, properties).start();
  }
}
