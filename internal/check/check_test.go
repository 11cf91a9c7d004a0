package check_test

import (
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/yaml"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/check"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/testprometheus"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

var (
	subject = placeholder.Subject{Namespace: "home", DaemonSet: "agent", Revision: "0123", Step: "2/eu-a", Nodes: []string{"a.example", "b"}, Pods: []string{"p", "q"}}
	minute  = metav1.Duration{Duration: time.Minute}
)

func overHTTP(url string) config.Check {
	return config.Check{Timeout: minute, HTTP: config.HTTPCheck{URL: url}}
}

func byQuery(url, query, expect string) config.Check {
	return config.Check{Timeout: minute, Prometheus: config.PrometheusCheck{URL: url, Query: query, Expect: expect}}
}

func expect(t *testing.T, checker check.Checker, c config.Check, want plan.Result, wantMessage string) {
	t.Helper()
	if got, message := checker.Ask(t.Context(), c, subject); got != want || !strings.Contains(message, wantMessage) {
		t.Errorf("%+v%+v:\nwant %s with %q\ngot  %s: %s", c.HTTP, c.Prometheus, want, wantMessage, got, message)
	}
}

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func awaitFailure(t *testing.T, c config.Check) {
	t.Helper()
	var message string
	if err := wait.PollUntilContextTimeout(t.Context(), 100*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		var result plan.Result
		result, message = check.Checker{}.Ask(ctx, c, subject)
		return result == plan.Fail, nil
	}); err != nil {
		t.Fatalf("%+v never failed: %s", c.Prometheus, message)
	}
}

func TestTheExamplesCheckSeesOnlyUpdatedPodsRestart(t *testing.T) {
	var restarts atomic.Int64
	url := testprometheus.Start(t, func() (text string) {
		// Both are on one node, as an old pod and its successor are until the next scrape.
		for pod, count := range map[string]int64{"p": 0, "q": restarts.Add(1)} {
			text += fmt.Sprintf("kube_pod_info{namespace=\"home\",pod=%q,node=\"b\"} 1\n", pod)
			text += fmt.Sprintf("kube_pod_container_status_restarts_total{namespace=\"home\",pod=%q} %d\n", pod, count)
		}
		return text
	})
	var example struct {
		Rollout struct{ Checks []config.Check }
	}
	text, err := os.ReadFile("../../examples/production/config.yaml")
	if err := errors.Join(err, yaml.Unmarshal(text, &example)); err != nil {
		t.Fatal(err)
	}
	c := byQuery(url, example.Rollout.Checks[0].Prometheus.Query, example.Rollout.Checks[0].Prometheus.Expect)
	awaitFailure(t, c)
	for pod, want := range map[string]plan.Result{"p": plan.Pass, "unscraped": plan.NoAnswer} {
		only := subject
		only.Pods = []string{pod}
		if got, message := (check.Checker{}).Ask(t.Context(), c, only); got != want {
			t.Errorf("on %s: want %s, got %s: %s", pod, want, got, message)
		}
	}
}

func TestARealPrometheus(t *testing.T) {
	url := testprometheus.Start(t, func() string {
		return `errors{node="a.example"} 0` + "\n" + `errors{node="aXexample"} 9` + "\n" + `errors{node="b"} 2` + "\n" + `errors{node="bb"} 9` + "\n"
	})
	awaitFailure(t, byQuery(url, "errors", ""))
	for _, c := range []struct {
		query, expect string
		want          plan.Result
		message       string
	}{
		{`errors{node=~"$nodes"} > 5`, "", plan.Pass, ""},
		{`errors{node=~"$nodes"} > 5`, `errors{node=~"$nodes"}`, plan.Pass, ""},
		{`sum by (node) (errors{node=~"$nodes"}) > 1`, "", plan.Fail, `returns 1 series, such as {node="b"} with the value 2`},
		{`errors{node!~"$nodes"} > 5`, "nothing", plan.Fail, "returns 2 series"},
		{`errors > 100`, `errors{node="$daemonset"}`, plan.NoAnswer, "expect returns no series"},
		{`errors{node="a.example"} / 0`, "", plan.NoAnswer, "only NaN"},
		{`errors > 100`, `errors{node="a.example"} / 0`, plan.NoAnswer, "expect: the query returns only NaN"},
		{`errors{node=~"$nodes"} / 0`, "", plan.Fail, "returns 1 series"},
		{`errors + on () errors`, "", plan.NoAnswer, "many-to-many"},
	} {
		expect(t, check.Checker{}, byQuery(url, c.query, c.expect), c.want, c.message)
	}
	expect(t, check.Checker{}, byQuery(url+"/elsewhere", "errors > 100", ""), plan.NoAnswer, "404")
}

func TestAReplyThatShowsNothingIsNoPass(t *testing.T) {
	const empty = `"data": {"resultType": "vector", "result": []}`
	for body, want := range map[string]plan.Result{
		`{"status": "success", ` + empty + `}`:                                             plan.Pass,
		`{"status": "success", "warnings": ["PromQL info: not a counter"], ` + empty + `}`: plan.Pass,
		`{"status": "success", "warnings": ["a store is down"], ` + empty + `}`:            plan.NoAnswer,
		`{"status": "success", "data": {"resultType": "matrix", "result": []}}`:            plan.NoAnswer,
		`{"status": "error", "error": "overloaded"}`:                                       plan.NoAnswer,
		`<html>Please log in</html>`:                                                       plan.NoAnswer,
		`{}`:                                                                               plan.NoAnswer,
		``:                                                                                 plan.NoAnswer,
	} {
		url := serve(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) })
		expect(t, check.Checker{}, byQuery(url, "up == 0", ""), want, "")
	}
	endless := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		for err := error(nil); err == nil; {
			_, err = io.WriteString(w, strings.Repeat(" ", 1<<16))
		}
	})
	expect(t, check.Checker{}, byQuery(endless, "up == 0", ""), plan.NoAnswer, "larger than 4 MiB")
}

func TestTheStatusDecidesAnHTTPCheck(t *testing.T) {
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		status, _ := strconv.Atoi(r.FormValue("status"))
		w.WriteHeader(status)
		fmt.Fprint(w, "too\nmany \x1b errors")
	})
	expect(t, check.Checker{}, overHTTP(url+"?status=200"), plan.Pass, "")
	expect(t, check.Checker{}, overHTTP(url+"?status=204"), plan.Pass, "")
	expect(t, check.Checker{}, overHTTP(url+"?status=412"), plan.Fail, "too many errors")
	for _, status := range []string{"404", "429", "500"} {
		result, message := check.Checker{}.Ask(t.Context(), overHTTP(url+"?status="+status), subject)
		if result != plan.NoAnswer || !strings.Contains(message, status) || strings.Contains(message, "errors") {
			t.Errorf("%s: got %s: %s", status, result, message)
		}
		expect(t, check.Checker{}, byQuery(url+"?status="+status, "up == 0", ""), plan.NoAnswer, status)
	}
}

func TestAnHTTPCheckIsToldItsSubject(t *testing.T) {
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		http.Error(w, fmt.Sprint(r.Method, " ", r.RequestURI, " ", string(body)), http.StatusPreconditionFailed)
	})
	expect(t, check.Checker{}, overHTTP(url+"/$daemonset/$step?on=$nodes"), plan.Fail,
		`POST /agent/2%2Feu-a?on=a.example,b {"namespace":"home","daemonSet":"agent","revision":"0123","step":"2/eu-a","nodes":["a.example","b"],"pods":["p","q"]}`)
}

func TestNoRedirectIsFollowedAndNoReplyAwaitedForEver(t *testing.T) {
	var followed atomic.Bool
	elsewhere := serve(t, func(http.ResponseWriter, *http.Request) { followed.Store(true) })
	redirects := serve(t, func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, elsewhere, http.StatusTemporaryRedirect)
	})
	hangs := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	})
	for _, c := range []config.Check{overHTTP(redirects), byQuery(redirects, "up", "")} {
		if expect(t, check.Checker{}, c, plan.NoAnswer, "redirects"); followed.Load() {
			t.Error("a redirect was followed")
		}
	}
	for _, c := range []config.Check{overHTTP(hangs), byQuery(hangs, "up", "")} {
		c.Timeout.Duration = 50 * time.Millisecond
		expect(t, check.Checker{}, c, plan.NoAnswer, "no reply within 50ms")
	}
}

func folderWith(t *testing.T, files map[string]string) string {
	folder := t.TempDir()
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(folder, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return folder
}

func checkerWith(t *testing.T, endpoints ...string) (checker check.Checker) {
	for _, text := range endpoints {
		if err := checker.Endpoints.Set(text); err != nil {
			t.Fatal(err)
		}
	}
	return checker
}

func echoCredentials(w http.ResponseWriter, r *http.Request) {
	http.Error(w, "["+r.Header.Get("Authorization")+"]", http.StatusPreconditionFailed)
}

func TestCredentialsGoOnlyToTheirEndpoint(t *testing.T) {
	listed, other := serve(t, echoCredentials), serve(t, echoCredentials)
	team := folderWith(t, map[string]string{"token": "first\n"})
	checker := checkerWith(t, listed+"/team="+team, listed+"/team/inner/="+folderWith(t, map[string]string{"username": "u", "password": "p"}), listed+"/lost="+t.TempDir())
	for url, want := range map[string]string{
		listed + "/team":         "[Bearer first]",
		listed + "/team/x?y=1":   "[Bearer first]",
		listed + "/team/inner/x": "[Basic dTpw]",
		listed + "/teammate":     "[]",
		listed + "/team%2Fx":     "[]",
		listed + "/?/team":       "[]",
		other + "/team":          "[]",
		strings.Replace(listed, "127.0.0.1", "localhost", 1) + "/team": "[]",
	} {
		expect(t, checker, overHTTP(url), plan.Fail, want)
	}
	for _, outside := range []string{"/team/../x", "/team/%2e%2e/x", "/team/..;/x"} {
		expect(t, checker, overHTTP(listed+outside), plan.NoAnswer, "has ..")
	}
	expect(t, checker, overHTTP(listed+"/lost"), plan.NoAnswer, "check the Secret")

	if err := os.WriteFile(filepath.Join(team, "token"), []byte("rotated"), 0o600); err != nil {
		t.Fatal(err)
	}
	expect(t, checker, overHTTP(listed+"/team"), plan.Fail, "[Bearer rotated]")
}

func TestACAIsTrustedOnlyForItsEndpoint(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(echoCredentials))
	defer server.Close()
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	checker := checkerWith(t, server.URL+"/team="+folderWith(t, map[string]string{"ca.crt": string(ca), "token": "t"}))
	expect(t, checker, overHTTP(server.URL+"/team"), plan.Fail, "[Bearer t]")
	expect(t, checker, overHTTP(server.URL+"/other"), plan.NoAnswer, "certificate")
}

func TestAnEndpointIsAPlainURLAndAFolder(t *testing.T) {
	for _, text := range []string{"https://p", "https://p=", "p:9090=/f", "https://u:p@p=/f", "https://p/$step=/f", "https://p?a=b=/f"} {
		if new(check.Endpoints).Set(text) == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestNoAnswerShowsNothingOfAPageOrOfOurPort(t *testing.T) {
	page := serve(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "a private page") })
	expect(t, check.Checker{}, byQuery(page, "up == 0", ""), plan.NoAnswer, "the reply is not that of a Prometheus server")

	resetting := serve(t, func(w http.ResponseWriter, r *http.Request) {
		_, readErr := io.Copy(io.Discard, r.Body)
		connection, _, err := http.NewResponseController(w).Hijack()
		if err := errors.Join(readErr, err); err != nil {
			t.Error(err)
			return
		}
		if err := errors.Join(connection.(*net.TCPConn).SetLinger(0), connection.Close()); err != nil {
			t.Error(err)
		}
	})
	expect(t, check.Checker{}, overHTTP(resetting), plan.NoAnswer, "read "+strings.TrimPrefix(resetting, "http://")+": read: connection reset")
}
